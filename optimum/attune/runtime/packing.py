"""Moves tensors between the caller's `[B, T, ...]` and the one row `[1, N, ...]` that the layers run on."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache


class Packing:
    def __init__(self, index: Tensor, batch: int, length: int, returned: int) -> None:
        self.index = index  # [N], into the rows laid end to end
        self.batch = batch
        self.length = length
        self.returned = returned  # Any tokens after these only ride along.

    def pack(self, x: Tensor) -> Tensor:
        rows = x.expand(self.batch, self.length, *x.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.index.to(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        """Skipped positions hold zeros."""
        rows = x.new_zeros(self.batch * self.length, *x.shape[2:])
        index, x = self.index.to(x.device), x.squeeze(0)
        if self.returned < len(x):
            index, x = index[: self.returned], x[: self.returned]
        return rows.index_copy_(0, index, x).unflatten(0, (self.batch, self.length))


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
