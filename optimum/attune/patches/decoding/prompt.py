"""The decoder's first call in `generate`: each distinct prompt once, and without its padding."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from ...families import family_of
from ...families.heads import HeadCall, Reads, reads_of
from ...runtime import caches
from ...runtime.batch import KEYWORD, Batch, can_read, on_device, read_together
from ..calls import is_table
from ..fingerprint import fingerprint
from ..padding.head import takes_batch
from ..padding.packed import is_checkpointed, makes_cache
from ..padding.prefixes import is_random
from ..state import STATE
from .plan import CACHES


def count_chunks(config: GenerationConfig, input_ids: Tensor, mask: Any, arguments: dict[str, Any]) -> int:
    """In how many calls the decoder is given the prompt."""
    if config.prefill_chunk_size is None:
        return 1
    cache = next((arguments[it] for it in CACHES if hasattr(arguments.get(it), "get_seq_length")), None)
    length, past = input_ids.shape[1], 0 if cache is None else int(cache.get_seq_length())
    repeats_past = past < length and (mask is None or mask.shape[1] == length)  # Else its tokens are all new.
    return math.ceil((length - past if repeats_past else length) / config.prefill_chunk_size)


def run_prompt(
    forward: Callable[..., Any], model: Any, decoder: Any, inputs: dict[str, Any], name: str, is_unwatched: bool
) -> Any:
    """`inputs[name]` is the cache. With `is_unwatched`, no hook or wrapper of the user's sees the decoder's result."""
    cache = inputs.get(name)
    is_new = type(cache) is DynamicCache and not getattr(cache, "_is_user_defined", False) and not cache.offloading
    if not is_new or caches.with_keys(cache) or is_checkpointed(decoder):
        return forward(**inputs)
    if any(inputs.get(it, getattr(decoder.config, it)) for it in ("output_attentions", "output_hidden_states")):
        return forward(**inputs)
    if family_of(decoder).token_wise and takes_batch(decoder) and makes_cache(decoder, inputs):
        inputs[name] = None  # A model that packs its rows makes a cache of its own.
        if is_unwatched and reads_of(model) is Reads.NEXT_TOKENS:
            inputs.setdefault(KEYWORD, Batch()).head = HeadCall(Reads.NEXT_TOKENS, {"logits_to_keep": 1}, None, None)
    tensors = {key: it for key, it in inputs.items() if isinstance(it, Tensor)}
    if not is_unwatched or (found := _distinct_rows(decoder, inputs, tensors, cache)) is None:
        return forward(**inputs)
    firsts, sources = (on_device(it, tensors["input_ids"].device) for it in found)
    output = forward(**inputs | {key: it[firsts] if len(it) > 1 else it for key, it in tensors.items()})
    for field, it in list(output.items()):
        if isinstance(it, Tensor):
            output[field] = it[sources]
        else:
            it.reorder_cache(sources)
    vars(decoder)[STATE].counters.took("prefixes")
    return output


def _distinct_rows(decoder: Any, inputs: dict[str, Any], tensors: dict[str, Tensor], cache: Any) -> Any:
    """The first row of each kind, and the kind of each row. None if all differ, or must all run."""
    ids = tensors.get("input_ids")
    if ids is None or ids.ndim != 2 or len(ids) == 1 or not can_read(ids) or not caches.is_ordinary(cache):
        return None
    mask = inputs.get("attention_mask")
    if not all(is_table(it, *ids.shape) for it in tensors.values()) or not isinstance(mask, Tensor | None):
        return None
    if inputs.get("output_router_logits") or vars(decoder.config).get("output_router_logits"):
        return None
    rows = np.concatenate(read_together([it.expand(ids.shape) for it in tensors.values()]), 1)
    numbers: dict[bytes, int] = {}
    sources = np.array([numbers.setdefault(it.tobytes(), len(numbers)) for it in rows])
    if len(numbers) == len(rows) or is_random(decoder) or isinstance(fingerprint(decoder, ids.device), str):
        return None
    return np.unique(sources, return_index=True)[1], sources
