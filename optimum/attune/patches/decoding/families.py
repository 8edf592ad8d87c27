"""Which models' decoding step is known to be the same at every token, and up to what length."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from transformers import DynamicCache, GenerationMixin

from ...families import family_of
from ..configs import NAME, implementation
from ..foreign import is_library_code
from ..methods import is_replaced
from ..static.steps import is_recurrent


def has_stock_loop(model: Any) -> bool:
    return type(model)._sample is GenerationMixin._sample and is_library_code(GenerationMixin._sample)


def unsupported_reason(model: Any) -> str | None:
    if not has_stock_loop(model):
        return "it has a decoding loop of its own"
    if is_replaced(model, "prepare_inputs_for_generation"):
        return "a wrapper prepares its inputs for each token"  # As PEFT's prompt tuning does.
    if not all(map(is_library_code, (model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation))):
        return "other code prepares its inputs for each token"
    if is_recurrent(model):
        return None
    config = model.config
    masks = family_of(config).step_masks
    if masks is None or config.get_text_config() is not config:
        return "its decoding step is not known to be the same at every token"
    if implementation(model) != NAME:
        return "its attention is not patched"
    if getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    found = set(windows(config))
    if 1 in found or (masks == "one" and found != {getattr(config, "sliding_window", None)}):
        return "its cache and its mask disagree about the sliding window"
    return None


def windows(config: Any) -> list[int | None]:
    """Each layer's sliding window."""
    return [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=config).layers]


def length_limit(model: Any) -> float:
    """Past this many positions the rotary frequencies change, or Phi-3 starts its cache again."""
    config = model.config
    limits = [
        getattr(config, "original_max_position_embeddings", math.inf) if config.model_type == "phi3" else math.inf
    ]
    for layer_type, kind in _varying_rotary_types(model).items():
        parameters = config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]
        if kind == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
        else:  # At the limit itself, frequencies that an earlier call has stretched are not reset.
            limits.append(model.base_model.rotary_emb.original_max_seq_len - 1)
    return min(limits)


@contextlib.contextmanager
def fixed_frequencies(model: Any) -> Iterator[None]:
    """Within `length_limit` they stay as the prompt left them, but the module would read the length on the host."""
    if not _varying_rotary_types(model):
        yield
        return
    rotary = model.base_model.rotary_emb
    kinds = rotary.rope_type
    rotary.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    try:
        yield
    finally:
        rotary.rope_type = kinds


def _varying_rotary_types(model: Any) -> dict[str | None, str]:
    kinds = getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", "default")
    by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    return {name: kind for name, kind in by_layer_type.items() if "dynamic" in kind or kind == "longrope"}
