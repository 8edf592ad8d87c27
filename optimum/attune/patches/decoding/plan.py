"""Which memory a decoder's call on one token needs, and for how many steps that will do."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from ...models.recurrent.cache import RecurrentCache
from ...runtime import caches
from ...runtime.batch import has_holes
from ...runtime.caches import Layout, Memory, RecurrentMemory
from ...runtime.graphs import bucket
from ..calls import CONSTANTS, parameters_of
from .rotary import length_limit

CACHES = ("cache", "past_key_values", "cache_params", "state")
MIN_STEPS = 4  # A new recording replays the third.
MIN_SLOTS = 128
SLOTS_AHEAD = 256  # A generous max_new_tokens costs no memory until it is used.
TOO_SHORT = "too few tokens are left to gain from a recording"
_LOADED = ("attention_mask", "encoder_hidden_states", "encoder_attention_mask")


class Plan(NamedTuple):
    kind: Any
    layout: Layout
    room: float
    real: np.ndarray  # [B, T]: which of the cache's columns are no padding
    tokens: Tensor


def decoder_of(model: Any) -> Any:
    """The stack of layers that runs for each token, or None. A few models name their head so, or themselves."""
    found = (model.get_decoder(), *model.children())
    return next((it for it in found if isinstance(it, PreTrainedModel) and it is not model), None)


def tokens_of(inputs: dict[str, Any]) -> Tensor:
    return inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]


def signature(inputs: dict[str, Any], cache_name: str) -> Hashable:
    return tuple(
        (name, it.shape, it.dtype, it.device) if isinstance(it, Tensor) else (name, it)
        for name, it in inputs.items()
        if name not in _LOADED and name != cache_name
    )


def varying(inputs: dict[str, Any], cache_name: str, memory: Any) -> dict[str, Any]:
    """The inputs that each step is given anew."""
    return {name: it for name, it in inputs.items() if name != cache_name and name not in memory.replaces()}


def plan_for(
    decoder: Any, inputs: dict[str, Any], name: str, cache: Any, mask: Any, steps: int, capacity: int | None
) -> Plan | str:
    """`mask` is the prompt's, for a decoder that is given its masks ready-made. A text says why there is no plan."""
    tokens = tokens_of(inputs)
    given = (key for key, it in inputs.items() if not isinstance(it, (Tensor, *CONSTANTS)))
    if others := sorted({*given} - {name, "attention_mask"}):
        return f"the call has {', '.join(others)}"
    if isinstance(cache, (list, RecurrentCache)):
        return Plan(RecurrentMemory, Layout(RecurrentMemory.tensors_of(cache)), math.inf, np.empty((0, 0)), tokens)
    has_source = cache is not (own := caches.own_part(cache))
    if not caches.is_ordinary(cache) or has_source != (inputs.get("encoder_hidden_states") is not None):
        return "its cache is not of an ordinary kind"

    layers = caches.with_keys(own)
    lengths = {int(it.get_seq_length()) for it in layers} or {0}
    real = _real_columns(inputs.get("attention_mask"), mask, len(tokens), length := lengths.pop())
    if lengths or real is None or any(len(it.keys) != len(tokens) for it in layers):
        return "its cache does not hold one key for each token"
    is_padded, positions = not real.all(), inputs.get("position_ids")
    is_shifted = is_padded and positions is not None and not has_source
    keeps_padding = is_padded and (not is_shifted or has_holes(real) or not real[:, -1].all())
    capacity = capacity or bucket(max(length + min(steps, SLOTS_AHEAD), MIN_SLOTS))
    windows, room = {caches.window_of(it) for it in layers}, float(capacity - length)
    if all(it is not None and it <= capacity for it in windows):
        capacity, room = max(filter(None, windows), default=0), math.inf
    if (limit := length_limit(decoder)) < math.inf:
        room = min(room, limit - max(length, 0 if positions is None else int(positions.max())))
    if room < 1:
        return "its rotary frequencies follow the length from here on"
    source = 0
    if has_source:
        if "encoder_attention_mask" in parameters_of(decoder):
            inputs.setdefault("encoder_attention_mask", None)
        source, is_masked = caches.source_length(inputs)
        source = bucket(source) if is_masked else source
    return Plan(
        Memory, Layout(Memory.tensors_of(cache), capacity, keeps_padding, is_shifted, source), room, real, tokens
    )


def _real_columns(given: Any, prompts: Any, rows: int, length: int) -> np.ndarray | None:
    real = np.ones((rows, length), bool)
    mask = given if given is None or (isinstance(given, Tensor) and given.ndim == 2) else prompts
    if mask is None or not length:
        return real
    if mask.shape != (rows, length + 1) and (mask is given or mask.ndim != 2 or mask.shape[1] > length):
        return None
    real[:, : mask.shape[1]] = (mask[:, :length] != 0).numpy(force=True)
    return real
