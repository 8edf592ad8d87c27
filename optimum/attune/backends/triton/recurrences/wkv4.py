"""Launches wkv4's kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.recurrence import Recurrence, Tensors
from ..launching import card, ceil_div, dense, launch
from .calls import boundaries, kept_slots, slot_count
from .wkv4_backward import (
    wkv4_gradient_ends_kernel,
    wkv4_gradient_kernel,
    wkv4_gradient_sums_kernel,
    wkv4_totals_kernel,
)
from .wkv4_forward import wkv4_output_kernel, wkv4_starts_kernel, wkv4_sums_kernel

TILE = 16  # Tokens between the states that are kept: these add 3/16 to half-precision keys and values.
SHORTEST_SEGMENT, LONGEST_SEGMENT = 64, 128
CHANNELS_PER_MULTIPROCESSOR = 1024  # Segments shrink until the card has this much work at once.
# By kernel: channels in a program, its warps, and the tokens or segments that it asks memory for at once.
TILINGS = {
    "sums": (256, 4, TILE),
    "output": (256, 4, TILE),
    "step": (256, 4, 1),
    "gradient_sums": (256, 4, TILE),
    "gradient": (128, 4, TILE),
    "join": (32, 1, 8),  # 16 segments at once would take five times as long to compile.
    "totals": (16, 4, 128),
}
_ABSENT = (None, None, None)


class Spec(NamedTuple):
    channels: int
    block_c: int
    warps: int
    tile: int
    final_gradient: bool
    stages: int = 1


@functools.cache
def _plan(kernel: str, channels: int, final_gradient: bool = False) -> tuple[Spec, int]:
    """A kernel's constants, and its programs for each slot."""
    spec = Spec(channels, *TILINGS[kernel], final_gradient)
    return spec, ceil_div(channels, spec.block_c)


def _segment(k: Tensor) -> int:
    filling = k.numel() // (card(k.device).multiprocessors * CHANNELS_PER_MULTIPROCESSOR)
    return min(max(filling // TILE * TILE, SHORTEST_SEGMENT), LONGEST_SEGMENT)


def _records(k: Tensor, count: int, parts: int) -> Tensor:
    return k.new_empty(count, parts, k.shape[2], dtype=torch.float32)


def _layout(call: Recurrence) -> tuple[Tensor | None, Tensor | None]:
    return None if call.key_mask is None else call.key_mask.contiguous(), boundaries(call)


def empty_kept(call: Recurrence) -> Tensors:
    return (_records(call.inputs[0], kept_slots(call, TILE), 3),)


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    k, v, w, u = map(dense, call.inputs)
    _, tokens, channels = k.shape
    state, layout = tuple(map(dense, call.state)) or _ABSENT, _layout(call)
    segment = _segment(k)
    slots, sizes = slot_count(call, segment), (call.sequences, tokens, segment)
    segments = _records(k, slots if tokens > segment else 1, 4)
    if tokens > segment:
        spec, blocks = _plan("sums", channels)
        launch(wkv4_sums_kernel, slots * blocks, spec, (k, v, w, segments, *layout), *sizes)
        spec, blocks = _plan("join", channels)
        launch(wkv4_starts_kernel, call.sequences * blocks, spec, (segments, *state, layout[1]), tokens, segment)

    out = call.empty_out()
    final = call.empty_state() if call.output_final_state else ()
    kept = empty_kept(call) if call.trains else ()
    spec, blocks = _plan("step" if tokens == 1 and not call.trains else "output", channels)
    tensors = (k, v, w, u, out, segments, kept[0] if kept else None, *state, *(final or _ABSENT), *layout)
    launch(wkv4_output_kernel, slots * blocks, spec, tensors, *sizes)
    return out, final, kept


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    k, _, w, u, *_ = shared = tuple(map(dense, (*call.inputs, d_out, *kept)))
    _, tokens, channels = k.shape
    d_end, layout = tuple(map(dense, d_final)) or _ABSENT, _layout(call)
    segment = _segment(k)
    slots, sizes = slot_count(call, segment), (call.sequences, tokens, segment)
    segments = _records(k, slots, 6)
    spec, blocks = _plan("gradient_sums", channels)
    launch(wkv4_gradient_sums_kernel, slots * blocks, spec, (*shared, segments, *d_end, *layout), *sizes)
    spec, blocks = _plan("join", channels)
    launch(wkv4_gradient_ends_kernel, call.sequences * blocks, spec, (segments, *d_end[:2], layout[1]), tokens, segment)

    d_k, d_v, shares = call.empty_out(), call.empty_out(), _records(k, slots, 2)
    d_state = call.empty_state() if call.state else ()
    spec, blocks = _plan("gradient", channels, bool(d_final))
    tensors = (*shared, segments, d_k, d_v, shares, *(d_state or _ABSENT), *layout)
    launch(wkv4_gradient_kernel, slots * blocks, spec, tensors, *sizes)
    d_w, d_u = torch.empty_like(w), torch.empty_like(u)
    spec, blocks = _plan("totals", channels)
    launch(wkv4_totals_kernel, blocks, spec, (shares, d_w, d_u), slots)
    return d_k, d_v, d_w, d_u, *d_state
