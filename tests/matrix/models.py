"""Tiny models of each family, the same on every call, and padded batches for them."""

import copy

import torch
import transformers

from optimum import attune
from tests.patches.tiny import VOCABULARY, batch_for, tiny_config, tiny_model

_RECURRENT = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
_WHISPER = {
    "num_mel_bins": 8, "max_source_positions": 12, "max_target_positions": 64, "suppress_tokens": [5],
    "begin_suppress_tokens": [6],
}  # fmt: skip


def _perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def _whisper():
    return _perturbed(transformers.WhisperForConditionalGeneration(tiny_config("whisper", **_WHISPER)))


_BUILDERS = {
    "Llama": lambda **fields: tiny_model("llama", **fields),
    "GPT-2": lambda: tiny_model("gpt2"),
    "Whisper": _whisper,
    "RWKV-4": lambda: _perturbed(transformers.RwkvForCausalLM(transformers.RwkvConfig(**_RECURRENT))),
    "RWKV-6": lambda: _perturbed(attune.Rwkv6ForCausalLM(attune.Rwkv6Config(**_RECURRENT, head_size=32))),
    "GSA": lambda: _perturbed(attune.GSAForCausalLM(attune.GSAConfig(**_RECURRENT, num_heads=2, num_slots=16))),
}


def expected_and_patched(name, device, backend=None, **fields):
    """A model on the CPU to believe, and its patched copy on the device.

    The first is stock where stock is right. The recurrent ones run on the operations' definitions.
    """
    torch.manual_seed(0)
    expected = _BUILDERS[name](**fields) if name in _BUILDERS else tiny_model(name, **fields)
    if expected.can_generate():
        expected.generation_config.eos_token_id = 1
    patched = copy.deepcopy(expected).to(device)
    attune.patch(patched, backend)
    if name in ("RWKV-4", "RWKV-6", "GSA"):
        attune.patch(expected, "reference")
    return expected, patched


def prompts(model):
    """Three left-padded rows, on the CPU, as `generate` takes them."""
    batch = moved(batch_for(model), "cpu")
    if model.main_input_name == "input_ids":
        return batch
    features = torch.randn(3, 8, 24, generator=torch.Generator().manual_seed(2))
    return {
        "input_features": features,
        "decoder_input_ids": batch["input_ids"],
        "decoder_attention_mask": batch["attention_mask"],
    }


def moved(batch, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


def training_step(model, batch):
    """The logits of real tokens, with zeros elsewhere, after a backward pass. It reads nothing from the device."""
    model.zero_grad()
    mask = batch.get("decoder_attention_mask", batch.get("attention_mask"))
    logits = model(**batch, use_cache=False).logits * mask[..., None]
    logits.sin().mean().backward()
    return logits.detach()


def gradients_of(model):
    return torch.cat([p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None])


class NormFactorAttention(transformers.models.llama.modeling_llama.LlamaAttention):
    """As forks of Llama have it: part of the scale is a buffer, which the backward pass needs."""

    def __init__(self, config, layer_idx):
        super().__init__(config, layer_idx)
        self.register_buffer("norm_factor", torch.tensor(config.head_dim**0.25), persistent=False)

    def forward(self, hidden_states, *args, **kwargs):
        return super().forward(hidden_states / self.norm_factor, *args, **kwargs)


def reward_model():
    """A bfloat16 Llama with a `norm_factor` buffer in each layer."""
    torch.manual_seed(0)
    model = transformers.LlamaModel(tiny_config("llama", use_cache=False))
    for index, layer in enumerate(model.layers):
        layer.self_attn = NormFactorAttention(model.config, index)
    return _perturbed(model).to(torch.bfloat16)
