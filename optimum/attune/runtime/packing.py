"""Moves tensors between the caller's `[B, T, ...]` and the one row `[1, N, ...]` that the layers run on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..backends import devices
from .sharing import Sharing


def with_riders(
    kept: np.ndarray, device: torch.device, rider: int | None = None, length: int | None = None
) -> tuple[np.ndarray, int]:
    """The indices of the kept tokens and then of some that only ride along, and the number of the former.

    Riders are copies of a skipped token that round the row's length up, so that lengths recur. `rider` must be one.
    """
    index = np.flatnonzero(kept)
    count, least = len(index), len(index) + (rider is not None)
    riders = (length or max(least, min(devices.round_length(least, device), kept.size - 1))) - count
    return np.append(index, np.full(riders, kept.argmin() if rider is None else rider)), count


class Packing:
    def __init__(self, index: Tensor, batch: int, length: int, returned: int) -> None:
        self.index = index  # [N], into the rows laid end to end
        self.batch = batch
        self.length = length
        self.returned = returned  # Any tokens after these only ride along.
        self.shared: tuple[Sharing, Tensor] | None = None  # and the index of each token that is returned

    def fits(self, x: object) -> bool:
        """Whether it holds something for each token."""
        return isinstance(x, Tensor) and x.shape[:2] in ((self.batch, self.length), (1, self.length))

    def pack(self, x: Tensor) -> Tensor:
        rows = x.expand(self.batch, self.length, *x.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.index.to(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        """Skipped positions hold zeros."""
        rows = x.new_zeros(self.batch * self.length, *x.shape[2:])
        index, returned = self.index, self.returned
        if self.shared is not None:
            x, index, returned = self.shared[0].to(x.device).spread(x), self.shared[1], len(self.shared[1])
        index, x = index.to(x.device), x.squeeze(0)
        if returned < len(x):
            index, x = index[:returned], x[:returned]
        return rows.index_copy_(0, index, x).unflatten(0, (self.batch, self.length))

    def restore(self, x: Tensor) -> Tensor:
        """`unpack`, also for tokens that have lost their batch axis, as a router's logits have."""
        return self.unpack(x[None]).flatten(0, 1) if x.ndim == 2 else self.unpack(x)


class PaddedMask(NamedTuple):
    """A mask that cannot be packed. Attention then unpacks its inputs, and packs its result."""

    mask: Any
    packing: Packing


class UnpackingCache(DynamicCache):
    """Leaves the layers their packed keys and values, and fills the cache that the caller gets with unpacked ones."""

    def __init__(self, packing: Packing, config: Any) -> None:
        super().__init__()
        self.packing = packing
        self.filled = DynamicCache(config=config)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        padded_keys, padded_values = (self.packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self.filled.update(padded_keys, padded_values, layer_idx)
        return keys, values

    def fill(self, stacked: Tensor, indices: list[int]) -> None:
        """From what a `CollectingCache` has."""
        parts = self.packing.unpack(stacked).permute(2, 0, 3, 1, 4).unbind()
        for index, keys, values in zip(indices, parts[::2], parts[1::2], strict=True):
            self.filled.update(keys, values, index)


class CollectingCache(DynamicCache):
    """Leaves the layers their packed keys and values, and notes them."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: list[int] = []
        self._parts: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        self.indices.append(layer_idx)
        self._parts += keys.transpose(1, 2), values.transpose(1, 2)
        return keys, values

    def stacked(self) -> Tensor:
        """`[1, N, 2 * layers, H, D]`."""
        if len({it.dtype for it in self._parts}) > 1:
            raise ValueError("its cache holds several dtypes")
        return torch.stack(self._parts, 2)
