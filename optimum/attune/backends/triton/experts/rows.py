"""The kernels between and after the experts' products. A program has one block of one row."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import ceil_div, dense, kernel, launch
from ..layers.glu import TILE, activation, places, spec_for


class Spec(NamedTuple):
    width: int
    block: int
    blocks: int  # in a row
    chosen: int  # experts for each token
    groups: int
    warps: int = 4
    stages: int = 1


@kernel
def combine_kernel(RESULTS, ROWS, ENDS, OUT, SPEC: tl.constexpr):
    """OUT [N, width] is the sum of each token's ROWS [N, chosen] of RESULTS, but for those past the last group."""
    BLOCK: tl.constexpr = SPEC.block
    CHOSEN: tl.constexpr = SPEC.chosen
    token = (tl.program_id(0) // SPEC.blocks).to(tl.int64)
    columns = tl.program_id(0) % SPEC.blocks * BLOCK + tl.arange(0, BLOCK)
    inside, routed = columns < SPEC.width, tl.load(ENDS + SPEC.groups - 1)
    total = tl.zeros([BLOCK], tl.float32)
    for place in tl.static_range(CHOSEN):
        row = tl.load(ROWS + token * SPEC.chosen + place)
        is_written = columns < tl.where(row < routed, SPEC.width, 0)
        total += tl.load(RESULTS + row * SPEC.width + columns, mask=is_written, other=0.0).to(tl.float32)
    tl.store(OUT + token * SPEC.width + columns, total.to(OUT.dtype.element_ty), mask=inside)


@kernel
def activate_kernel(HIDDEN, SHARES, OUT, SPEC: tl.constexpr):
    """The activation of HIDDEN [M, width or 2 * width], times SHARES [M]."""
    gates, ups, offsets, inside = places(HIDDEN, None, SPEC)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32) if SPEC.gated else 1.0
    value, _ = activation(tl.load(gates, mask=inside, other=0.0).to(tl.float32), SPEC)
    share = tl.load(SHARES + tl.program_id(0) // SPEC.blocks).to(tl.float32)
    tl.store(OUT + offsets, (value * up * share).to(OUT.dtype.element_ty), mask=inside)


@kernel
def activate_backward_kernel(HIDDEN, SHARES, D_OUT, D_HIDDEN, D_SHARE_PARTS, SPEC: tl.constexpr):
    gates, ups, offsets, inside = places(HIDDEN, None, SPEC)
    d_gates, d_ups, _, _ = places(D_HIDDEN, None, SPEC)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32) if SPEC.gated else 1.0
    value, slope = activation(tl.load(gates, mask=inside, other=0.0).to(tl.float32), SPEC)
    d_out = tl.load(D_OUT + offsets, mask=inside, other=0.0).to(tl.float32)
    tl.store(D_SHARE_PARTS + tl.program_id(0), tl.sum(d_out * value * up, 0))
    d_out *= tl.load(SHARES + tl.program_id(0) // SPEC.blocks).to(tl.float32)
    tl.store(d_gates, (d_out * up * slope).to(D_HIDDEN.dtype.element_ty), mask=inside)
    if SPEC.gated:
        tl.store(d_ups, (d_out * value).to(D_HIDDEN.dtype.element_ty), mask=inside)


@functools.cache
def _spec(width: int, chosen: int, groups: int) -> Spec:
    block = min(TILE, triton.next_power_of_2(width))
    return Spec(width, block, ceil_div(width, block), chosen, groups)


def combine(results: Tensor, rows: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    spec = _spec(results.shape[1], rows.shape[1], len(ends))
    out = results.new_empty(len(rows), spec.width, dtype=dtype)
    launch(combine_kernel, len(rows) * spec.blocks, spec, (dense(results), dense(rows), ends, out))
    return out


def activate(hidden: Tensor, shares: Tensor, name: str, gated: bool) -> Tensor:
    spec = spec_for(hidden.shape[1] // (1 + gated), name, gated)
    out = hidden.new_empty(len(hidden), spec.width)
    launch(activate_kernel, len(hidden) * spec.blocks, spec, (dense(hidden), dense(shares), out))
    return out


def activate_backward(hidden: Tensor, shares: Tensor, d_out: Tensor, name: str, gated: bool) -> tuple[Tensor, Tensor]:
    spec = spec_for(d_out.shape[1], name, gated)
    d_hidden, parts = hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), spec.blocks, dtype=torch.float32)
    launch(activate_backward_kernel, parts.numel(), spec, (dense(hidden), dense(shares), dense(d_out), d_hidden, parts))
    return d_hidden, parts.sum(1)
