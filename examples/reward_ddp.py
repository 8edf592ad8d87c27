"""Train a reward model with LoRA. Each step has two forward passes, chosen and rejected, and one backward pass.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 examples/reward_ddp.py
"""

import torch
from ddp_loop import RANK, loop_parser, process_device, train
from inputs import PAIRS, Row, add_inputs, load_tokenizer, read_rows
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from optimum import attune


def main(device: torch.device) -> None:
    parser = loop_parser(output_dir="build/reward_ddp", learning_rate=1e-4)
    add_inputs(parser, PAIRS)
    parser.add_argument("--no_lora", action="store_true", help="train every weight")
    args = parser.parse_args()
    rows = read_rows(args.data, PAIRS)
    tokenizer = load_tokenizer(args.model)
    tokenizer.truncation_side = "left"  # A pair differs at its end.

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    attune.patch(model)  # Otherwise DDP would overwrite the constant buffers between the two passes.
    if not args.no_lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))

    def rewards(model: nn.Module, texts: list[str]) -> Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=args.max_length, return_tensors="pt")
        return model(**batch.to(device)).logits

    def pair_loss(model: nn.Module, pairs: list[Row]) -> Tensor:
        chosen = rewards(model, [pair["prompt"] + pair["chosen"] for pair in pairs])
        rejected = rewards(model, [pair["prompt"] + pair["rejected"] for pair in pairs])
        return -nn.functional.logsigmoid(chosen - rejected).mean()

    train(model.to(device), pair_loss, rows, args)
    if RANK == 0:
        (model if args.no_lora else model.merge_and_unload()).save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)


if __name__ == "__main__":
    with process_device() as device:
        main(device)
