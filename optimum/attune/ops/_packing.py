"""Checks `cu_seqlens`, the boundaries of packed sequences, with at most one host read per tensor."""

import itertools
import weakref

import torch
from torch import Tensor

from .._compat import version_of
from ..backends import devices
from ._checks import check_tensor

# Every layer of a model passes the same tensor, so only the first waits for the device.
_verified: dict[int, tuple[tuple[int, int], weakref.ref[Tensor]]] = {}


def checked_cu_seqlens(cu_seqlens: Tensor, batch: int, tokens: int, device: torch.device) -> Tensor:
    """Return boundaries to hand to a backend, or raise."""
    check_tensor("cu_seqlens", cu_seqlens, (torch.int32, torch.int64), device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have shape [N + 1] with N >= 1, got {list(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1 that holds all the sequences, got a batch of {batch}")
    if torch.compiler.is_compiling():
        return _checked_at_run_time(cu_seqlens, tokens)
    _check_values(cu_seqlens, tokens)
    return cu_seqlens


def trust_cu_seqlens(cu_seqlens: Tensor, tokens: int) -> None:
    """Spare the host read for boundaries that are right by construction."""
    key = id(cu_seqlens)
    _verified[key] = _stamp(cu_seqlens, tokens), weakref.ref(cu_seqlens, lambda _: _verified.pop(key, None))


def _stamp(cu_seqlens: Tensor, tokens: int) -> tuple[int, int]:
    return tokens, -1 if cu_seqlens.is_inference() else version_of(cu_seqlens)


def _check_values(cu_seqlens: Tensor, tokens: int) -> None:
    known = _verified.get(id(cu_seqlens))
    if known is not None and known[0] == _stamp(cu_seqlens, tokens) and not devices.reads_are_free(cu_seqlens):
        return
    # Kernels bound every offset themselves, so values that cannot be read here still stay inside the tensors.
    if not devices.can_read(cu_seqlens):
        return
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0 or bounds[-1] != tokens:
        raise ValueError(f"cu_seqlens must run from 0 to the token count {tokens}, got {bounds[0]} to {bounds[-1]}")
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        if end < start:
            raise ValueError(f"cu_seqlens must not decrease, but entry {index + 1} is {end} after {start}")
    trust_cu_seqlens(cu_seqlens, tokens)


@torch.library.custom_op("attune::checked_cu_seqlens", mutates_args=())
def _checked_at_run_time(cu_seqlens: Tensor, tokens: int) -> Tensor:
    _check_values(cu_seqlens, tokens)
    # A compiled graph keeps an operation only for its result, which may not alias an input.
    return cu_seqlens.to(torch.int32, memory_format=torch.contiguous_format, copy=True)


@_checked_at_run_time.register_fake
def _checked_shape(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape, dtype=torch.int32)
