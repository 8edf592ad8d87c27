"""What one model call knows about its tokens: which are real, where documents begin, and who reads the result."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _compat
from ..backends import devices
from ..ops._packing import trust_cu_seqlens

KEYWORD = "attune_batch"  # under which a head hands it to its base model


class Batch:
    """A head makes it, its base model fills it in, and it then goes to the mask builder as `attention_mask`."""

    ndim = 4  # transformers passes such a mask on unread.

    # What the host has read, each `[B, T]`.
    real: np.ndarray
    kept: np.ndarray  # the real tokens, and those padded ones that the result depends on
    positions: np.ndarray
    ids: np.ndarray | None = None
    selected: np.ndarray | None = None  # the values of its head's selector, such as the labels
    # For each kept token, the kept token that is computed in its place, and for how many that is another.
    sources: np.ndarray | None = None
    repeats = 0
    row_size: int | None = None  # with its riders, where that must follow from the batch alone
    packs_anyway = False  # however little it saves
    # Where a document begins after another in the same row, as indices into the rows laid end to end.
    starts = np.empty(0, np.int64)

    def __init__(self, head: Any = None) -> None:
        self.head = head  # a `HeadCall`
        self.plans: dict[Any, Any] | None = None  # of the layers, while nothing in the model can have been edited
        self.callers_mask: Tensor | None = None  # [B, T], where a model around the base has made `built_masks` of it
        self.built_masks: dict[str, Any] | None = None
        self.vouched_to: list[Any] = []  # the `Evidence` of each stack that skipped padding on the head's word
        self.sharing: Any = None  # With a `Sharing`, the layout below is that of the whole sequences.
        self.may_blind = True  # False if each sequence is known to begin with a real token
        self.sides: dict[str, np.ndarray] = {}  # the padding that could be skipped, by where it lies in its row

    def bounds(self) -> np.ndarray:
        """Those of the rows and documents, in no order."""
        return np.concatenate([np.arange(len(self.real) + 1) * self.real.shape[1], self.starts])

    def laid_out(
        self, tokens: Tensor, key_mask: Tensor | None, cu_seqlens: Tensor | None, longest: int | None = None
    ) -> "Batch":
        """`tokens` is what the layers get: `[B, T, ...]`, or with `longest` one row of packed sequences."""
        rows, length = tokens.shape[:2]
        self.shape = (rows, 1, length, length)
        self.device: torch.device = tokens.device
        self.key_mask = key_mask  # bool [B, T]
        self.cu_seqlens = cu_seqlens  # over the rows laid end to end
        self.longest = length if longest is None else longest  # No sequence has more tokens.
        return self


def can_read(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not torch.jit.is_tracing() and devices.can_read(tensor)


def read_together(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Integer or bool tensors as arrays, after one wait for the device. None stays None."""
    given = [x for x in tensors if x is not None]
    if len(given) > 1 and not all(map(devices.reads_are_free, given)):
        flat = torch.cat([x.to(given[0].device).flatten() for x in given]).numpy(force=True)
        ends = itertools.accumulate(x.numel() for x in given)
        arrays = (flat[end - x.numel() : end].reshape(x.shape) for end, x in zip(ends, given, strict=True))
    else:
        arrays = (x.numpy(force=True) for x in given)
    return [None if x is None else next(arrays) for x in tensors]


def restarts(real: Any, positions: Any) -> Any:
    """Bool `[B, T - 1]`: whether each token after a row's first begins a further document. For arrays or tensors.

    A document starts where the positions return to the row's lowest. A row in which they repeat above 0, or fall only
    part of the way, is no packing.
    """
    if isinstance(positions, Tensor):
        real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
        lowest = torch.where(real, positions, positions.max()).amin(1, keepdim=True)
    else:
        real = np.ones_like(positions, dtype=bool) if real is None else real
        lowest = np.where(real, positions, positions.max()).min(1, keepdims=True)
    earlier, later = positions[:, :-1], positions[:, 1:]
    # A fall across padding does not count: `generate` numbers on from a right-padded row's last, padded, position.
    neighbours = real[:, :-1] & real[:, 1:]
    follows = real[:, 1:] & (real.cumsum(1)[:, :-1] > 0)
    # Positions that are all 0 are an ablation, not documents of one token.
    begins = (follows & (later == 0) & (real & (positions != 0)).any()) | (
        neighbours & (later < earlier) & (later == lowest)
    )
    is_irregular = (neighbours & (later <= earlier) & ~begins).any(1)
    return begins & ~is_irregular[:, None]


def starts_of(begins: np.ndarray) -> np.ndarray:
    """`restarts` as indices into the rows laid end to end."""
    rows, columns = begins.nonzero()
    return rows * (begins.shape[1] + 1) + columns + 1


def has_holes(real: np.ndarray) -> bool:
    """Whether some row has padding between two real tokens."""
    return bool(((real[:, 1:] > real[:, :-1]).sum(1) + real[:, 0] > 1).any())


def on_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def boundaries(bounds: np.ndarray, device: torch.device, is_sorted: bool = False) -> Tensor:
    """`cu_seqlens` from bounds in any order, the token count among them."""
    cu_seqlens = on_device((bounds if is_sorted else np.unique(bounds)).astype(np.int32), device)
    trust_cu_seqlens(cu_seqlens, int(bounds.max()))
    return cu_seqlens


def boundaries_at(begins: Tensor) -> Tensor:
    """`cu_seqlens` over the rows laid end to end, from a tensor such as `restarts` gives."""
    starts = torch.nn.functional.pad(begins, (1, 0), value=True).flatten()
    tokens = starts.shape[0]
    if torch.compiler.is_compiling() or can_read(starts):
        return _read_boundaries(starts)
    # Without a read the number of documents is unknown: leave room for the most, and the rest are empty.
    numbers = torch.arange(1, tokens + 2, device=starts.device)
    return torch.searchsorted(starts.cumsum(0), numbers, out_int32=True)


@torch.library.custom_op("attune::document_boundaries", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _read_boundaries(starts: Tensor) -> Tensor:
    tokens = starts.shape[0]
    cu_seqlens = torch.nn.functional.pad(starts.nonzero()[:, 0], (0, 1), value=tokens).int()
    trust_cu_seqlens(cu_seqlens, tokens)
    return cu_seqlens


@_read_boundaries.register_fake
def _boundaries_shape(starts: Tensor) -> Tensor:
    return starts.new_empty(_compat.unbacked_size(2), dtype=torch.int32)  # Nothing downstream branches on this size.
