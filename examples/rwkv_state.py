"""Tune the initial state of an RWKV-4 or RWKV-6 model, and none of its weights. It also runs under torchrun.

python examples/rwkv_state.py
"""

import sys

import torch
from ddp_loop import RANK, loop_parser, process_device, train
from inputs import TEXTS, Row, add_inputs, load_tokenizer, read_rows
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from optimum import attune


class TunedState(nn.Module):
    """A frozen model that begins every text from one learned state."""

    def __init__(self, model: PreTrainedModel, first_token: int) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        start = model.train()(torch.tensor([[first_token]], device=model.device), use_cache=True).state
        # RWKV-4's last two parts normalise the third. They stay fixed, so that its denominator stays positive.
        self.state = nn.ParameterList(nn.Parameter(part.contiguous(), index < 3) for index, part in enumerate(start))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask, state=list(self.state)).logits


def main(device: torch.device) -> None:
    parser = loop_parser(output_dir="build/rwkv_state", learning_rate=1e-2)
    add_inputs(parser, TEXTS, model="RWKV/rwkv-4-169m-pile")
    args = parser.parse_args()
    rows = read_rows(args.data, TEXTS)
    tokenizer = load_tokenizer(args.model)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    if model.config.model_type not in ("rwkv", "rwkv6"):
        sys.exit(f"{args.model}: a {model.config.model_type} model, not RWKV-4 or RWKV-6")
    attune.patch(model)  # Stock RWKV-4 overwrites the state that it is given, and its backward pass fails.
    tuned = TunedState(model, tokenizer.eos_token_id)

    def text_loss(tuned: nn.Module, rows: list[Row]) -> Tensor:
        texts = [row["text"] for row in rows]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=args.max_length, return_tensors="pt")
        ids, mask = batch.input_ids.to(device), batch.attention_mask.to(device)
        scored = mask[:, 1:].bool()
        logits = tuned(ids, mask)[:, :-1]
        return nn.functional.cross_entropy(logits[scored], ids[:, 1:][scored], reduction="sum") / len(rows)

    train(tuned, text_loss, rows, args)
    if RANK == 0:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        save_file(tuned.state.state_dict(), args.output_dir / "state.safetensors", metadata={"version": "1"})


if __name__ == "__main__":
    with process_device() as device:
        main(device)
