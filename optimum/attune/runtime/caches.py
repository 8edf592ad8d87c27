"""What a model remembers between tokens, in tensors that stay in place.

The prompt runs as usual. Its cache is then loaded into one of these, and unloaded when the ordinary loop or the caller
needs it again.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..models.recurrent.cache import RecurrentCache
from ..models.recurrent.outputs import CACHE


class _Ring:
    """Which slots hold keys, for the layers of one window. Attention ignores their order, so a window wraps around."""

    def __init__(self, batch: int, size: int, device: torch.device) -> None:
        self.size = size
        self.visible = torch.zeros(batch, 1, 1, size, dtype=torch.bool, device=device)
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)
        self.loaded = 0


class _Slots(DynamicLayer):
    """One layer's keys and values, `[B, H, ring.size, D]`."""

    keys: Tensor
    values: Tensor

    def __init__(self, ring: _Ring, like: Any) -> None:
        super().__init__()
        self.ring, self.is_initialized = ring, True
        self.keys, self.values = (x.new_empty(*x.shape[:2], ring.size, x.shape[3]) for x in (like.keys, like.values))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.ring.cursor, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self.ring.cursor, value_states.to(self.values.dtype))
        return self.keys, self.values


class KeysAndValues:
    def __init__(self, cache: Any, windows: list[int | None], capacity: int) -> None:
        batch, device = len(cache.layers[0].keys), cache.layers[0].keys.device
        self.windows = windows
        self.rings = {window: _Ring(batch, min(window or capacity, capacity), device) for window in set(windows)}
        self.positions = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self.layers: list[Any] = []

    @staticmethod
    def takes(inputs: dict[str, Any], windows: list[int | None]) -> bool:
        """Whether these are plain inputs for one more token."""
        cache, mask, positions = (inputs.get(name) for name in (CACHE, "attention_mask", "position_ids"))
        if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) != len(windows):
            return False
        length = cache.get_seq_length()
        for layer, window in zip(cache.layers, windows, strict=True):
            if type(layer) is not (DynamicSlidingWindowLayer if window else DynamicLayer) or layer.keys is None:
                return False
            held = length if window is None else min(length, window - 1)
            if getattr(layer, "sliding_window", None) != window or layer.keys.shape[2:3] != (held,):
                return False
        return positions is not None and positions.ndim == 2 and (mask is None or mask.shape[1] == length + 1)

    @staticmethod
    def shape(cache: Any, capacity: int) -> Hashable:
        return capacity, *((len(layer.keys), layer.keys.dtype, layer.values.dtype) for layer in cache.layers)

    def tensors(self) -> list[Tensor]:
        return [x for layer in self.layers for x in (layer.keys, layer.values)]

    def load(self, cache: Any, inputs: dict[str, Any]) -> None:
        """`cache` is left with views of the slots, so that its own memory is freed layer by layer."""
        for index, (layer, window) in enumerate(zip(cache.layers, self.windows, strict=True)):
            ring = self.rings[window]
            if index == len(self.layers):
                self.layers.append(_Slots(ring, layer))
            slots, ring.loaded = self.layers[index], layer.keys.shape[2]
            # A hidden NaN from an earlier call would still spoil a product with zero.
            layer.keys = slots.keys.zero_()[:, :, : ring.loaded].copy_(layer.keys)
            layer.values = slots.values.zero_()[:, :, : ring.loaded].copy_(layer.values)
        mask = inputs.get("attention_mask")
        for ring in self.rings.values():
            ring.cursor.fill_(ring.loaded)
            held = ring.visible.zero_()[:, 0, 0, : ring.loaded]
            held.fill_(True) if mask is None else held.copy_(mask[:, -1 - ring.loaded : -1] != 0)
        self.positions.copy_(inputs["position_ids"][:, -1:])

    def step(self, model: Any, tokens: Tensor) -> Tensor:
        masks = {
            "sliding_attention" if window else "full_attention": ring.visible.index_fill_(3, ring.cursor, True)
            for window, ring in self.rings.items()
        }
        mask = masks if len(masks) > 1 else next(iter(masks.values()))
        inputs = {"attention_mask": mask, "position_ids": self.positions, CACHE: Cache(layers=self.layers)}
        logits = model(input_ids=tokens, use_cache=True, return_dict=True, **inputs).logits
        self.positions.add_(1)
        for ring in self.rings.values():
            ring.cursor.add_(1).remainder_(ring.size)
        return logits

    def unload(self, cache: Any, steps: int, copy: bool) -> None:
        """Without `copy`, `cache` may share the slots' memory."""
        for layer, slots, window in zip(cache.layers, self.layers, self.windows, strict=True):
            written = slots.ring.loaded + steps
            held = written if window is None else min(written, window - 1)
            for name in ("keys", "values"):
                x = getattr(slots, name)
                x = x[:, :, :written] if written <= slots.ring.size else x.roll(-written, 2)
                setattr(layer, name, x[:, :, -held:].clone() if copy else x[:, :, -held:])
            if window:
                layer.cumulative_length += steps


class State:
    """A recurrent model's. RWKV-4 has a list of tensors, the others a `RecurrentCache`."""

    def __init__(self, cache: Any) -> None:
        self.parts = tree_map_only(Tensor, torch.empty_like, _parts(cache))

    @staticmethod
    def shape(cache: Any) -> Hashable:
        return tuple((part.shape, part.dtype) for part in _tensors(_parts(cache)))

    def tensors(self) -> list[Tensor]:
        return _tensors(self.parts)

    def load(self, cache: Any, inputs: dict[str, Any]) -> None:
        pairs = list(zip(self.tensors(), _tensors(_parts(cache)), strict=True))
        for dtype in {target.dtype for target, _ in pairs}:  # Tensors of one dtype are copied in one launch.
            targets, sources = zip(*(pair for pair in pairs if pair[0].dtype == dtype), strict=True)
            torch._foreach_copy_(targets, sources)

    def step(self, model: Any, tokens: Tensor) -> Tensor:
        is_list = isinstance(self.parts, list)
        state = self.parts if is_list else RecurrentCache(self.parts)
        output = model(input_ids=tokens, state=state, use_cache=True, return_dict=True)
        self.load(output["state" if is_list else CACHE], {})
        return output.logits

    def unload(self, cache: Any, steps: int, copy: bool) -> None:
        """`cache` is the one that the prompt's pass made, never the caller's."""
        parts = tree_map_only(Tensor, torch.clone, self.parts) if copy else self.parts
        if isinstance(cache, list):
            cache[:] = parts
        else:
            cache.layers, cache.tokens = parts, cache.tokens + steps


def _parts(cache: Any) -> Any:
    return cache if isinstance(cache, list) else cache.layers


def _tensors(parts: Any) -> list[Tensor]:
    return [part for part in tree_leaves(parts) if part is not None]
