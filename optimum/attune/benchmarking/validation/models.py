"""Small patched models with random weights on a device, against the CPU."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor

from ... import GSAConfig, Rwkv6Config, patch

VOCABULARY = 256
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 128, "head_dim": 32}
_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
}  # fmt: skip
CONFIGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Llama": (transformers.LlamaConfig, _ATTENTION),
    "Gemma 3": (transformers.Gemma3TextConfig, _ATTENTION | {"sliding_window": 8}),
    "GPT-2": (transformers.GPT2Config, _DROPOUT | {"n_head": 2, "bos_token_id": 1, "eos_token_id": 1}),
    "Qwen3.5": (transformers.Qwen3_5TextConfig, _ATTENTION | _HYBRID),
    "RWKV-4": (transformers.RwkvConfig, {}),
    "RWKV-6": (Rwkv6Config, {"head_size": 32}),
    "GSA": (GSAConfig, {"num_heads": 2, "num_slots": 16}),
}
_RECURRENT = ("RWKV-4", "RWKV-6", "GSA")  # Stock cannot pad them, so they are held to the operations' definitions.


def model_results(name: str, feature: str, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """The CPU's and the device's, of "training" or "generation"."""
    torch.manual_seed(0)
    kind, fields = CONFIGS[name]
    expected = transformers.AutoModelForCausalLM.from_config(kind(**_SIZES, **fields))
    with torch.no_grad():
        for parameter in expected.parameters():  # Large enough for a wrong mask to show.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    patch(model := copy.deepcopy(expected).to(device))
    if name in _RECURRENT:
        patch(expected, "reference")
    run = _training if feature == "training" else _generation
    return run(expected), run(model)


def _batch(length: int, device: torch.device, on_the_left: bool = False) -> dict[str, Tensor]:
    real = torch.arange(length) < torch.tensor([[length], [5]])
    real = real.flip(1) if on_the_left else real
    ids = torch.randint(3, VOCABULARY, real.shape, generator=torch.Generator().manual_seed(length)) * real
    return {"input_ids": ids.to(device), "attention_mask": real.long().to(device)}


def _training(model: Any) -> list[Tensor]:
    """The losses of two lengths, of which a Gaudi pads the second, and the gradients of both."""
    losses = []
    for length in (12, 15):
        batch = _batch(length, model.device)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        losses.append(model.train()(**batch, labels=labels, use_cache=False).loss)
        losses[-1].backward()
    gradients = torch.cat([it.grad.cpu().flatten() for it in model.parameters() if it.grad is not None])
    return [torch.stack(losses).detach().cpu(), gradients]


def _generation(model: Any) -> list[Tensor]:
    """The tokens of a plain call, and the logits of one that asks for them: a small model soon repeats itself."""
    options = _batch(12, model.device, on_the_left=True) | {"max_new_tokens": 6, "do_sample": False}
    tokens = model.eval().generate(**options, eos_token_id=None)
    logits = model.generate(**options, eos_token_id=None, output_logits=True, return_dict_in_generate=True).logits
    return [tokens.cpu().float(), torch.stack(logits).cpu()]
