"""Keeps the documents of a packed batch apart in `ops.wkv4`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops._packing import trust_cu_seqlens


def boundaries(starts: Tensor, batch: int) -> Tensor | None:
    """`cu_seqlens` over the rows laid end to end, or None if each row is one document. Waits for the device."""
    firsts = functional.pad(starts.expand(batch, -1)[:, 1:], (1, 0), value=True).flatten()
    later = firsts[1:].nonzero()[:, 0] + 1
    cu_seqlens = torch.cat([later.new_zeros(1), later, later.new_full((1,), len(firsts))])
    if torch.compiler.is_compiling():
        return cu_seqlens
    trust_cu_seqlens(cu_seqlens, len(firsts))
    return None if len(later) < batch else cu_seqlens


def wkv4_by_document(
    key: Tensor, value: Tensor, decay: Tensor, bonus: Tensor, cu_seqlens: Tensor, real: Tensor | None, **options: Any
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """A row's final state is that of its last document."""
    batch, length, channels = key.shape
    in_one_row = key.reshape(1, -1, channels), value.reshape(1, -1, channels)
    options["key_mask"] = None if real is None else real.reshape(1, -1)
    average, sums = ops.wkv4(*in_one_row, decay, bonus, cu_seqlens=cu_seqlens, **options)
    if sums is None:
        return average.view(key.shape), None
    last = torch.searchsorted(cu_seqlens, torch.arange(1, batch + 1, device=key.device) * length) - 1
    return average.view(key.shape), tuple(part.index_select(0, last) for part in sums)
