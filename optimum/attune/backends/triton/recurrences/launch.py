"""Launching a recurrence's kernels: the form that their tensors must have, and one `Launcher` per specialisation."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...recurrence_kernels import Recurrence
from ..launching import Card, Launcher, card_of

_launchers: dict[tuple[Any, ...], Launcher] = {}


def launch(function: Any, programs: int, spec: Any, tensors: tuple[Tensor | None, ...], *scalars: float) -> None:
    """Run a kernel whose parameters are tensors, then scalars, then a SPEC with `warps` and `stages`."""
    device = tensors[0].device  # type: ignore[union-attr]
    key = (function.fn, device, spec, *[None if x is None else x.dtype for x in tensors])
    launcher = _launchers.get(key)
    if launcher is None:
        # Other cards hold the operands of a matrix product in registers too.
        registers = getattr(spec, "registers", None) if card(device).capability == 90 else None
        options = {"num_warps": spec.warps, "num_stages": spec.stages, "maxnreg": registers}
        launcher = _launchers[key] = Launcher(function, device, **options)
    launcher(programs, 1, *tensors, *scalars, spec)


@functools.cache
def card(device: torch.device) -> Card:
    return card_of(device)


def dense(x: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as a layer's result is already."""
    x = x.contiguous()
    return x if x.data_ptr() % 16 == 0 else x.clone()


def boundaries(call: Recurrence) -> Tensor | None:
    return None if call.cu_seqlens is None else call.cu_seqlens.contiguous()


def slot_count(call: Recurrence, block: int) -> int:
    """The slots that `slots.find_slot` tells apart."""
    batch, tokens = call.inputs[0].shape[:2]
    return batch * ceil_div(tokens, block) if call.cu_seqlens is None else tokens // block + call.sequences


def kept_slots(call: Recurrence, block: int) -> int:
    """The length of a kept tensor: one to spare, since torch.compile makes a graph of its own for a size of 1."""
    return slot_count(call, block) + 1


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def block_for(size: int, largest: int) -> int:
    """A power of two that covers `size` if `largest` allows, and is wide enough for a matrix product."""
    return max(16, min(largest, 1 << (size - 1).bit_length()))


def is_step(call: Recurrence) -> bool:
    """Whether the call decodes: one token for each row, and no backward pass."""
    return call.inputs[0].shape[1] == 1 and call.cu_seqlens is None and not call.trains


def only(tensors: Sequence[Tensor]) -> Tensor | None:
    return tensors[0] if tensors else None
