"""One row for each architecture that needs one, by its folder in `transformers.models`. `make sweep` tries them all."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

_MODELS = "transformers.models."


@dataclass(frozen=True)
class Family:
    package: str = ""  # that of its files; empty for code that derives from no model of transformers
    encoder: bool = False  # It is causal only with `is_decoder`. Masked language models need not say so.
    token_wise: bool = False  # Only attention mixes positions, so padding can be skipped.
    fuses_loss: bool = False  # Its causal LM ends in a linear head and a plain cross-entropy,
    caps_logits: bool = False  # with `final_logit_softcapping` between them.
    step_masks: Literal["one", "by layer type"] | None = None  # what its decoding step takes, if that can be replayed
    tests_mask_type: bool = False  # It asks whether its mask is a tensor.
    own_attention: tuple[str, ...] = ()  # classes that look as if they called the attention interface, and do not
    block_sparse: tuple[str, ...] = ()  # classes that build their mask only for eager and sdpa
    keeps_bits: bool = False  # Its patch promises stock's bits, so no part is fused.
    pools_padding: bool = False  # Real positions read padded ones.


_LLAMA = Family(token_wise=True, fuses_loss=True, step_masks="one")
_QWEN = replace(_LLAMA, step_masks="by layer type")
_GEMMA2 = replace(_QWEN, caps_logits=True)

FAMILIES = {
    "bert": Family(token_wise=True),
    "bert_generation": Family(encoder=True),
    "bigbird_pegasus": Family(own_attention=("BigBirdPegasusEncoderAttention",)),
    "blt": Family(pools_padding=True),
    "ctrl": Family(tests_mask_type=True),
    "diffusion_gemma": Family(tests_mask_type=True),
    "gemma": _LLAMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA2,
    "gemma3n": Family(own_attention=("Gemma3nAudioAttention", "Gemma3nAudioConformerAttention")),
    "gemma4": Family(own_attention=("Gemma4AudioAttention",)),
    "gpt2": _LLAMA,
    "llama": _LLAMA,
    "minimax_m3_vl": Family(block_sparse=("MiniMaxM3VLAttention",)),
    "mistral": _LLAMA,
    "mixtral": Family(token_wise=True),
    "phi3": _LLAMA,
    "pix2struct": Family(tests_mask_type=True),
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "siglip2": Family(own_attention=("Siglip2MultiheadAttentionPoolingHead",)),
    "weathernext2": Family(tests_mask_type=True),
    "xlstm": Family(keeps_bits=True),
}
_UNKNOWN = Family(tests_mask_type=True)


def family_of(member: object) -> Family:
    """The row for a model, one of its parts or its config, or for the class of one."""
    return _row(member if isinstance(member, type) else type(member))


@functools.cache
def _row(kind: type) -> Family:
    file = next((it.__module__ for it in kind.__mro__ if it.__module__.startswith(_MODELS)), None)
    if file is None:
        return _UNKNOWN
    name = file.split(".")[2]
    return replace(FAMILIES.get(name, Family()), package=f"{_MODELS}{name}.")
