"""Reads a batch's mask, positions and labels from the device in one go, and works on them on the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends import devices
from ...ops._packing import trust_cu_seqlens

_NONE = np.empty(0, np.int64)


class Survey(NamedTuple):
    """Arrays `[B, T]`, each None where the call has no such tensor."""

    real: np.ndarray | None  # also None if the mask hides nothing
    positions: np.ndarray | None
    evidence: np.ndarray | None  # what the head says decides its reading


def read(mask: Tensor | None, positions: Tensor | None, evidence: Tensor | None) -> Survey:
    tensors = [x for x in (mask, positions, evidence) if x is not None]
    if len(tensors) > 1 and not all(map(devices.reads_are_free, tensors)):
        arrays = iter(torch.stack([x.to(tensors[0].device) for x in tensors]).numpy(force=True))
    else:
        arrays = (x.numpy(force=True) for x in tensors)
    real = None if mask is None else next(arrays).astype(bool)
    return Survey(
        None if real is None or real.all() else real,
        None if positions is None else next(arrays),
        None if evidence is None else next(arrays),
    )


def restarts(real: Any, positions: Any) -> Any:
    """Bool `[B, T - 1]`: whether each token after a row's first begins a further document. For arrays or tensors."""
    earlier, later = positions[:, :-1], positions[:, 1:]
    at_zero = (later == 0) & positions.any()  # Positions that are all 0 are an ablation, not documents of one token.
    if real is None:
        return at_zero | (later < earlier)
    # A fall across padding does not count: `generate` numbers on from a right-padded row's last, padded, position.
    return real[:, 1:] & (real.cumsum(1)[:, :-1] > 0) & (at_zero | (real[:, :-1] & (later < earlier)))


def document_starts(found: Survey, splits_at_gaps: bool) -> np.ndarray:
    """Where a document begins after another in the same row, as indices into the rows laid end to end."""
    if found.positions is None:
        return _NONE
    begins = np.diff(found.positions) != 1 if splits_at_gaps else restarts(found.real, found.positions)
    rows, columns = begins.nonzero()
    return rows * found.positions.shape[1] + columns + 1


def has_holes(real: np.ndarray) -> bool:
    """Whether some row has padding between two real tokens."""
    return bool(((real[:, 1:] > real[:, :-1]).sum(1) + real[:, 0] > 1).any())


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def boundaries(bounds: np.ndarray, device: torch.device) -> Tensor:
    """`cu_seqlens` from bounds in any order, the token count among them."""
    cu_seqlens = on_device(np.unique(bounds).astype(np.int32), device)
    trust_cu_seqlens(cu_seqlens, int(bounds.max()))
    return cu_seqlens
