"""Keys and values in tensors that stay in place. Each row has a length of its own, from its first real token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer, StaticLayer

from .batch import on_device


class Ring:
    """Which slots hold keys, for the layers of one window. A row's token t lies in slot t % size."""

    def __init__(self, counts: Tensor, window: int | None, capacity: int, has_holes: bool, is_shifted: bool) -> None:
        self.lengths, self.columns_on_device = counts[:-1], counts[-1]
        self.window, self.size = window, min(window or capacity, capacity)
        self.has_holes = has_holes  # Some padding is stored, so that only `visible` tells which slots count.
        self.keeps_columns = not is_shifted and window is None  # A key's slot is its column in the batch.
        self.visible = counts.new_zeros(len(self.lengths), self.size, dtype=torch.bool)
        self.cursor = counts.new_zeros(len(self.lengths), 1)
        self.columns = 0  # of the batch, as the host counts them
        self.is_in_step = False

    def admit_token(self) -> None:
        self.visible.scatter_(1, torch.remainder(self.lengths[:, None], self.size, out=self.cursor), True)

    def load(self, real: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """The column of `real` [B, T] that each slot takes. One that stays empty takes the last, which is finite."""
        self.columns = real.shape[1]
        last = (self.columns - 1 - shifts)[:, None]
        tokens = last - (last - np.arange(self.size)) % self.size
        columns = np.where(tokens < 0, self.columns - 1, tokens + shifts[:, None])
        self.visible.copy_(on_device((tokens >= 0) & np.take_along_axis(real, columns, 1), self.visible.device))
        return columns


class Offset(int):
    """Zero, as a cache's offset of its keys. It tells the mask builder which ring they lie in."""

    ring: Ring


class Slots(DynamicLayer):
    """One layer's `[B, H, ring.size, D]`. Outside a step, it answers as the layer that it stands for would."""

    keys: Tensor
    values: Tensor

    def __init__(self, ring: Ring, like: Any) -> None:
        DynamicLayer.__init__(self)
        self.ring, self.is_initialized, self.is_sliding = ring, True, ring.window is not None
        self.keys, self.values = (x.new_empty(*x.shape[:2], ring.size, x.shape[3]) for x in (like.keys, like.values))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for slots, new in ((self.keys, key_states), (self.values, value_states)):
            places = self.ring.cursor[:, None, None].expand(*slots.shape[:2], 1, slots.shape[3])
            slots.scatter_(2, places, new.to(slots.dtype).view(places.shape))
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.ring.columns_on_device if self.ring.is_in_step else self.ring.columns

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        ring = self.ring
        if not ring.is_in_step:
            held = held_by(ring.window, ring.columns)
            return held + query_length, ring.columns - held
        offset = Offset()
        offset.ring = ring
        return ring.size, offset

    def reorder_cache(self, beam_idx: Any) -> None:
        """Beams of one prompt have one length."""
        for x in (self.keys, self.values):
            x.copy_(x.index_select(0, beam_idx.to(x.device)))

    def load(self, layer: Any, columns: Tensor) -> None:
        """`columns` is `Ring.load`'s. One that a window has dropped lands in the slot that is written next."""
        places = (columns - max(0, self.ring.columns - layer.keys.shape[2])).clamp_(min=0)[:, None, :, None]
        for slots, x in ((self.keys, layer.keys), (self.values, layer.values)):
            # Beside a Gaudi, transformers replaces torch.gather with a function that has no `out`.
            torch.ops.aten.gather.out(x, 2, places.expand(slots.shape), out=slots)

    def unload(self, layer: Any, shifts: Tensor) -> None:
        """Padding that was not stored holds zeros."""
        columns, is_static = self.ring.columns, isinstance(layer, StaticLayer)
        held = min(columns, layer.max_cache_len) if is_static else held_by(self.ring.window, columns)
        tokens = (torch.arange(columns - held, columns, device=shifts.device) - shifts[:, None])[:, None, :, None]
        for name in ("keys", "values"):
            slots = getattr(self, name)
            x = slots.gather(2, (tokens % self.ring.size).expand(*slots.shape[:2], held, slots.shape[3]))
            x.masked_fill_(tokens < 0, 0)
            getattr(layer, name)[:, :, :held].copy_(x) if is_static else setattr(layer, name, x)
        if is_static:
            layer.cumulative_length.fill_(held)
        if self.is_sliding:
            setattr(layer, "cumulative_length_int" if is_static else "cumulative_length", columns)


class SlotsAndStates(Slots, LinearAttentionLayer):  # type: ignore[misc]
    """For a layer that has attention and a recurrence side by side."""

    def reorder_cache(self, beam_idx: Any) -> None:
        Slots.reorder_cache(self, beam_idx)
        LinearAttentionLayer.reorder_cache(self, beam_idx)


def held_by(window: int | None, columns: int) -> int:
    """The keys that a growing cache keeps between steps."""
    return columns if window is None else min(columns, window - 1)
