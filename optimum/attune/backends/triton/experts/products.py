"""Matrix products over rows that are sorted into groups. `ends` [E] holds the row after each group's last."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .... import _compat
from ..launching import block_for, card, ceil_div, dense, kernel, launch, tf32_allowed


class Spec(NamedTuple):
    groups: int
    group_block: int  # covers them
    inner: int  # the width of the left factor's rows
    outer: int  # that of the result's
    rows: int  # in a tile
    inner_block: int
    outer_block: int
    transposed: bool  # The weights lie in memory as [E, outer, inner].
    precision: str
    warps: int
    stages: int


@kernel
def grouped_product_kernel(X, WEIGHTS, ENDS, OUT, SPEC: tl.constexpr):
    """X [M, inner] times WEIGHTS [E, inner, outer]. Tiles are numbered group after group, and spare programs leave."""
    OUTER_TILES: tl.constexpr = (SPEC.outer + SPEC.outer_block - 1) // SPEC.outer_block
    ROWS: tl.constexpr = SPEC.rows
    OUTER_BLOCK: tl.constexpr = SPEC.outer_block
    tile = tl.program_id(0) // OUTER_TILES
    groups = tl.arange(0, SPEC.group_block)
    ends = tl.load(ENDS + groups, mask=groups < SPEC.groups, other=0)
    starts = tl.load(ENDS + groups - 1, mask=(groups > 0) & (groups < SPEC.groups), other=0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    tiles_so_far = tl.cumsum(tiles, 0)
    group = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    if group < SPEC.groups:
        first = tl.sum(tl.where(groups == group, starts + (tile - tiles_so_far + tiles) * ROWS, 0), 0)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        is_row = rows < tl.load(ENDS + group)
        columns = (tl.program_id(0) % OUTER_TILES * OUTER_BLOCK + tl.arange(0, OUTER_BLOCK))[None, :]
        weights = WEIGHTS + group.to(tl.int64) * (SPEC.inner * SPEC.outer)
        total = tl.zeros([ROWS, OUTER_BLOCK], tl.float32)
        for start in range(0, SPEC.inner, SPEC.inner_block):
            steps = start + tl.arange(0, SPEC.inner_block)
            x = tl.load(X + rows * SPEC.inner + steps[None, :], mask=is_row & (steps < SPEC.inner)[None, :], other=0.0)
            places = columns * SPEC.inner + steps[:, None] if SPEC.transposed else steps[:, None] * SPEC.outer + columns
            weight = tl.load(weights + places, mask=(steps < SPEC.inner)[:, None] & (columns < SPEC.outer), other=0.0)
            total = tl.dot(x, weight, total, input_precision=SPEC.precision)
        tl.store(
            OUT + rows * SPEC.outer + columns, total.to(OUT.dtype.element_ty), mask=is_row & (columns < SPEC.outer)
        )


@kernel
def grouped_outer_kernel(LEFT, RIGHT, ENDS, OUT, SPEC: tl.constexpr):
    """For each group, the transpose of LEFT [M, inner] times RIGHT [M, outer]. A group without rows gets zeros."""
    INNER_BLOCK: tl.constexpr = SPEC.inner_block
    OUTER_BLOCK: tl.constexpr = SPEC.outer_block
    INNER_TILES: tl.constexpr = (SPEC.inner + INNER_BLOCK - 1) // INNER_BLOCK
    OUTER_TILES: tl.constexpr = (SPEC.outer + OUTER_BLOCK - 1) // OUTER_BLOCK
    group, tile = tl.program_id(0) // (INNER_TILES * OUTER_TILES), tl.program_id(0) % (INNER_TILES * OUTER_TILES)
    lefts = tile // OUTER_TILES * INNER_BLOCK + tl.arange(0, INNER_BLOCK)
    rights = (tile % OUTER_TILES * OUTER_BLOCK + tl.arange(0, OUTER_BLOCK))[None, :]
    end = tl.load(ENDS + group)
    total = tl.zeros([INNER_BLOCK, OUTER_BLOCK], tl.float32)
    for first in range(tl.load(ENDS + group - 1, mask=group > 0, other=0), end, SPEC.rows):
        rows = (first + tl.arange(0, SPEC.rows)).to(tl.int64)[:, None]
        left = tl.load(
            LEFT + rows * SPEC.inner + lefts[None, :], mask=(rows < end) & (lefts < SPEC.inner)[None, :], other=0.0
        )
        right = tl.load(RIGHT + rows * SPEC.outer + rights, mask=(rows < end) & (rights < SPEC.outer), other=0.0)
        total = tl.dot(tl.trans(left), right, total, input_precision=SPEC.precision)
    out = OUT + group.to(tl.int64) * (SPEC.inner * SPEC.outer) + lefts[:, None] * SPEC.outer + rights
    tl.store(out, total.to(OUT.dtype.element_ty), mask=(lefts < SPEC.inner)[:, None] & (rights < SPEC.outer))


@functools.cache
def _spec(groups: int, inner: int, outer: int, is_outer: bool, transposed: bool, is_half: bool, tf32: bool) -> Spec:
    """Three stages of these tiles fit the 99 KiB of shared memory that every card has."""
    wide, deep = (128, 64) if is_half else (64, 32)
    rows, inner_block = (deep, block_for(inner, wide)) if is_outer else (wide, block_for(inner, deep))
    blocks = rows, inner_block, block_for(outer, wide)
    precision = "tf32" if tf32 or is_half else "ieee"
    return Spec(groups, max(2, triton.next_power_of_2(groups)), inner, outer, *blocks, transposed, precision, 4, 3)


def _is_torchs(x: Tensor, groups: int, *widths: int) -> bool:
    """Elsewhere torch reads `ends` on the host, and loops over the groups."""
    is_native = x.is_cuda and x.dtype == torch.bfloat16 and card(x.device).capability in (90, 100, 103)
    return is_native and groups < 1024 and not any(width % 8 for width in widths)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    groups, inner, outer = weights.shape
    transposed = not weights.is_contiguous()
    x, weights = dense(x), dense(weights.mT).mT if transposed else dense(weights)
    if _is_torchs(x, groups, inner, outer):
        return _compat.grouped_mm(x, weights, ends)
    spec = _spec(groups, inner, outer, False, transposed, x.element_size() == 2, tf32_allowed())
    out, most_tiles = x.new_empty(len(x), outer), len(x) // spec.rows + min(groups, len(x))
    launch(grouped_product_kernel, most_tiles * ceil_div(outer, spec.outer_block), spec, (x, weights, ends, out))
    return out


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    left, right, groups, inner, outer = dense(left), dense(right), len(ends), left.shape[1], right.shape[1]
    if _is_torchs(left, groups, inner, outer):
        return _compat.grouped_mm(left.T, right, ends)
    spec = _spec(groups, inner, outer, True, False, left.element_size() == 2, tf32_allowed())
    out, tiles = (
        left.new_empty(groups, inner, outer),
        ceil_div(inner, spec.inner_block) * ceil_div(outer, spec.outer_block),
    )
    launch(grouped_outer_kernel, groups * tiles, spec, (left, right, ends, out))
    return out
