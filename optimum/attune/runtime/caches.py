"""What a model remembers between tokens, in tensors that stay in place: keys and values, windows and states.

The prompt runs as usual. Its cache is then loaded into a memory, which stands in for its layers until it is unloaded.
"""

import copy
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache, EncoderDecoderCache, StaticCache, cache_utils

from .. import _compat
from ..models.recurrent.cache import RecurrentCache
from .batch import on_device
from .graphs import copy_all
from .slots import Ring, Slots, SlotsAndStates

_KINDS = ("Full", "SlidingWindow", "StaticFull", "StaticSlidingWindow")
_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"),
        *("LinearAttentionLayer", *(f"LinearAttentionAnd{kind}AttentionLayer" for kind in _KINDS)),
    )
}
_SOURCE, _SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"


class Layout(NamedTuple):
    """All that tells one memory from another."""

    tensors: Hashable  # their sizes, apart from lengths, and dtypes
    capacity: int = 0
    has_holes: bool = False
    is_shifted: bool = False  # Rows leave out the padding before their first token.
    source: int = 0  # An encoder's output is padded to this length.


def own_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def is_ordinary(cache: Any) -> bool:
    parts = [cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else []
    return all(
        type(part) in (DynamicCache, StaticCache)
        and not part.offloading
        and all(type(it) in _LAYERS and not getattr(it, "record_past", False) for it in part.layers)
        and all(it.keys.ndim == 4 and window_of(it) != 1 for it in with_keys(part))
        for part in (own_part(cache), *parts)
    )


def with_keys(cache: Any) -> list[Any]:
    return [it for it in cache.layers if getattr(it, "keys", None) is not None]


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None) or layer.max_cache_len if layer.is_sliding else None


def _states(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a layer keeps the tensors of a convolution or a recurrence."""
    fields = vars(layer) if isinstance(layer, cache_utils.LinearAttentionLayer) else {}
    yield from ((fields, name) for name in _compat.STATE_COUNTERS if name in fields)
    for held in (it for it in fields.values() if type(it) is dict):
        yield from ((held, key) for key, it in held.items() if isinstance(it, Tensor))


class Memory:
    """For one of transformers' caches."""

    def __init__(self, cache: Any, layout: Layout, inputs: dict[str, Any], tokens: Tensor) -> None:
        self.layout, own = layout, own_part(cache)
        self._counts = tokens.new_zeros(len(tokens) + 1, dtype=torch.long)  # each row's tokens, and the batch's columns
        self._rings = {it: Ring(self._counts, it, *layout[1:4]) for it in set(map(window_of, with_keys(own)))}
        self._cache = _with_layers(own, list(map(self._twin, own.layers)))
        self._states = [(held, key, held[key]) for it in self._cache.layers for held, key in _states(it)]
        self._sources: dict[str, Tensor] = {}
        self._lent_for: list[Any] | None = None
        if layout.source:
            across = [copy.copy(it) for it in cache.cross_attention_cache.layers]
            for it in (it for it in across if it.keys is not None):
                it.keys, it.values = (_resized(x, 2, layout.source) for x in (it.keys, it.values))
            self._cache, self._cache.self_attention_cache = copy.copy(cache), self._cache
            self._cache.cross_attention_cache = _with_layers(cache.cross_attention_cache, across)
            self._cache.is_updated = dict(cache.is_updated)
            self._sources = {name: _resized(x, 1, layout.source) for name, x in _sources(inputs).items()}

    @staticmethod
    def tensors_of(cache: Any) -> Hashable:
        keys = [(window_of(it), it.keys.shape[:2], it.keys.dtype, it.values.dtype) for it in with_keys(own_part(cache))]
        states = [(held[key].shape, held[key].dtype) for it in own_part(cache).layers for held, key in _states(it)]
        return *keys, *states

    def _twin(self, layer: Any) -> Any:
        twin = copy.copy(layer)
        vars(twin).update({name: dict(it) for name, it in vars(layer).items() if type(it) is dict})
        for held, key in list(_states(twin)):
            held[key] = held[key].clone()
        if getattr(layer, "keys", None) is None:
            return twin
        kind = SlotsAndStates if isinstance(layer, cache_utils.LinearAttentionLayer) else Slots
        slots = kind(self._rings[window_of(layer)], layer)
        vars(slots).update(vars(twin) | vars(slots))
        return slots

    def tensors(self) -> list[Tensor]:
        parts = [own_part(self._cache), *([self._cache.cross_attention_cache] if self.layout.source else [])]
        keys = [x for part in parts for it in with_keys(part) for x in (it.keys, it.values)]
        return [*keys, *self._sources.values(), *(it for _, _, it in self._states)]

    def load(self, cache: Any, real: np.ndarray, inputs: dict[str, Any]) -> None:
        """`real` [B, T] tells which of the cache's columns are no padding."""
        device, columns = self._counts.device, real.shape[1]
        self._shifts = real.argmax(1) if self.layout.is_shifted else np.zeros(len(real), np.int64)
        self._counts.copy_(on_device(np.append(columns - self._shifts, columns), device))
        places = {ring: on_device(ring.load(real, self._shifts), device) for ring in self._rings.values()}
        for twin, layer in zip(own_part(self._cache).layers, own_part(cache).layers, strict=True):
            if isinstance(twin, Slots):
                twin.load(layer, places[twin.ring])
        given = [held[key] for it in own_part(cache).layers for held, key in _states(it)]
        copy_all([it for _, _, it in self._states], given)
        if self.layout.source:
            across = zip(*(with_keys(it.cross_attention_cache) for it in (self._cache, cache)), strict=True)
            for twin, layer in across:
                _fill(twin.keys, 2, layer.keys)
                _fill(twin.values, 2, layer.values)
            for name, x in _sources(inputs).items():
                _fill(self._sources[name], 1, x)

    def replaces(self) -> set[str]:
        """The names of the inputs that `step` brings itself."""
        return {"attention_mask", *self._sources}

    def step(self, forward: Any, cache_name: str, inputs: dict[str, Any]) -> Any:
        rings = sorted(self._rings.values(), key=lambda ring: -ring.size)
        for ring in rings:
            ring.admit_token()
            ring.is_in_step = True
        try:
            own = {cache_name: self._cache, "attention_mask": rings[0].visible if rings else None}
            output = forward(**inputs, **self._sources, **own)
        finally:
            for ring in rings:
                ring.is_in_step = False
        self._counts.add_(1)
        self._gather_states()
        return output

    def lend(self, cache: Any) -> None:
        """From now on `cache` answers from this memory, and its own keys are freed."""
        own = own_part(cache)
        for layer in with_keys(own) if type(own) is DynamicCache else ():
            layer.keys = layer.values = layer.keys.new_empty(0)
        self._lent_for, own.layers = own.layers, list(own_part(self._cache).layers)

    def next_token(self, cache: Any) -> Any:
        """Before a replay. Returns the cache that the caller gets back."""
        self._gather_states()
        for ring in self._rings.values():
            ring.columns += 1
        return cache

    def _gather_states(self) -> None:
        """Beam search, and a few models, put new tensors in their place."""
        for held, key, tensor in self._states:
            if held[key] is not tensor:
                held[key] = tensor.copy_(held[key])

    def unload(self, cache: Any, is_needed: bool) -> None:
        own, layers, self._lent_for = own_part(cache), self._lent_for, None
        twins, own.layers = own.layers, layers
        self._gather_states()
        shifts = on_device(self._shifts, self._counts.device)
        for twin, layer in zip(twins, own.layers, strict=True) if is_needed else ():
            if isinstance(twin, Slots):
                twin.unload(layer, shifts)
            for (held, key), (ours, our_key) in zip(_states(layer), _states(twin), strict=True):
                held[key].copy_(ours[our_key])


class RecurrentMemory:
    """For a model that returns a new state from each call: RWKV-4's list of tensors, or a `RecurrentCache`."""

    def __init__(self, cache: Any, layout: Layout, *unused: Any) -> None:
        self.layout, self._parts = layout, tree_map_only(Tensor, torch.empty_like, _parts(cache))

    @staticmethod
    def tensors_of(cache: Any) -> Hashable:
        return tuple((part.shape, part.dtype) for part in _tensors(_parts(cache)))

    def tensors(self) -> list[Tensor]:
        return _tensors(self._parts)

    def load(self, cache: Any, *unused: Any) -> None:
        copy_all(self.tensors(), _tensors(_parts(cache)))

    def replaces(self) -> set[str]:
        return {"attention_mask"}

    def step(self, forward: Any, cache_name: str, inputs: dict[str, Any]) -> Any:
        is_list = isinstance(self._parts, list)
        output = forward(**inputs, **{cache_name: list(self._parts) if is_list else RecurrentCache(self._parts)})
        self.load(next(it for it in output.values() if isinstance(it, (list, RecurrentCache))))
        return output

    def lend(self, cache: Any) -> None:
        self._handed_out = cache

    def next_token(self, cache: Any) -> Any:
        if cache is not self._handed_out:  # Beam search has reordered it.
            self.load(cache)
        is_list = isinstance(cache, list)
        self._handed_out = list(self._parts) if is_list else RecurrentCache(self._parts, cache.tokens + 1)
        return self._handed_out

    def unload(self, cache: Any, is_needed: bool) -> None:
        last, self._handed_out = self._handed_out, None
        if is_needed:
            parts = tree_map_only(Tensor, torch.clone, _parts(last))
            last.__setitem__(slice(None), parts) if isinstance(last, list) else setattr(last, "layers", parts)


def source_length(inputs: dict[str, Any]) -> tuple[int, bool]:
    """That of the encoder's output, and whether the decoder takes a mask for it."""
    return inputs[_SOURCE].shape[1], _SOURCE_MASK in inputs


def _sources(inputs: dict[str, Any]) -> dict[str, Tensor]:
    source, mask = inputs[_SOURCE], inputs.get(_SOURCE_MASK)
    if _SOURCE_MASK not in inputs:
        return {_SOURCE: source}
    mask = source.new_ones(source.shape[:2], dtype=torch.bool) if mask is None else mask != 0
    return {_SOURCE: source, _SOURCE_MASK: mask}


def _with_layers(cache: Any, layers: list[Any]) -> Any:
    twin = copy.copy(cache)
    twin.layers = layers
    return twin


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    return x.new_empty(*x.shape[:axis], size, *x.shape[axis + 1 :])


def _fill(target: Tensor, axis: int, x: Tensor) -> None:
    (target.zero_() if target.shape != x.shape else target).narrow(axis, 0, x.shape[axis]).copy_(x)


def _parts(cache: Any) -> Any:
    return cache if isinstance(cache, list) else cache.layers


def _tensors(parts: Any) -> list[Tensor]:
    return [part for part in tree_leaves(parts) if part is not None]
