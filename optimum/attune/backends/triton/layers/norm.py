"""RMSNorm with the residual add. Tensors are [rows, width], and a tile holds whole rows."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import card, ceil_div, dense, kernel, launch
from .results import empty_norm

TILE = 2048  # elements, unless one row is longer
BACKWARD_WARPS = 16  # on each multiprocessor: as many as their registers allow


class Spec(NamedTuple):
    width: int
    block: int
    rows: int
    unit_offset: bool
    warps: int
    stages: int = 1


@triton.jit
def _scale(WEIGHT, columns, SPEC: tl.constexpr):
    scale = tl.load(WEIGHT + columns, mask=columns < SPEC.width, other=0.0).to(tl.float32)
    if SPEC.unit_offset:
        scale += 1.0
    return scale[None, :]


@triton.jit
def _tile(index, row_count, columns, SPEC: tl.constexpr):
    rows = tl.arange(0, SPEC.rows).to(tl.int64) + tl.cast(index, tl.int64) * SPEC.rows
    return rows[:, None] * SPEC.width + columns[None, :], (rows < row_count)[:, None] & (columns < SPEC.width)[None, :]


@kernel
def norm_kernel(X, RESIDUAL, WEIGHT, OUT, STREAM, row_count: tl.int64, eps: tl.float32, SPEC: tl.constexpr):
    columns = tl.arange(0, SPEC.block)
    offsets, inside = _tile(tl.program_id(0), row_count, columns, SPEC)
    scale = _scale(WEIGHT, columns, SPEC)
    stream = tl.load(X + offsets, mask=inside, other=0.0)  # [rows, block]
    if RESIDUAL is not None:
        residual = tl.load(RESIDUAL + offsets, mask=inside, other=0.0)
        stream = (stream.to(tl.float32) + residual.to(tl.float32)).to(STREAM.dtype.element_ty)
        tl.store(STREAM + offsets, stream, mask=inside)
    wide = stream.to(tl.float32)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, axis=1) / SPEC.width + eps)[:, None]
    if not SPEC.unit_offset:
        unit = unit.to(stream.dtype).to(tl.float32)
    tl.store(OUT + offsets, (unit * scale).to(OUT.dtype.element_ty), mask=inside)


@kernel
def norm_backward_kernel(
    STREAM, WEIGHT, D_OUT, D_STREAM, D_X, D_WEIGHT_PARTS, row_count: tl.int64, tiles: tl.int32, eps: tl.float32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Each program sums the weight's gradient over its own tiles, in a fixed order, into [programs, width]."""
    columns = tl.arange(0, SPEC.block)
    scale = _scale(WEIGHT, columns, SPEC)
    ROWS: tl.constexpr = SPEC.rows
    BLOCK: tl.constexpr = SPEC.block
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, inside = _tile(index, row_count, columns, SPEC)
        stream = tl.load(STREAM + offsets, mask=inside, other=0.0).to(tl.float32)
        d_out = tl.load(D_OUT + offsets, mask=inside, other=0.0).to(tl.float32)
        if D_STREAM is not None:
            d_stream = tl.load(D_STREAM + offsets, mask=inside, other=0.0)
        inverse = tl.rsqrt(tl.sum(stream * stream, axis=1) / SPEC.width + eps)[:, None]
        unit = tl.where(inside, stream * inverse, 0.0)  # With eps = 0, a row past the end is 0 * inf.
        d_unit = d_out * scale
        d_x = (d_unit - unit * (tl.sum(d_unit * unit, axis=1) / SPEC.width)[:, None]) * inverse
        if D_STREAM is not None:
            d_x += d_stream.to(tl.float32)
        tl.store(D_X + offsets, d_x.to(D_X.dtype.element_ty), mask=inside)
        if D_WEIGHT_PARTS is not None:
            d_weight += d_out * unit
    if D_WEIGHT_PARTS is not None:
        part = D_WEIGHT_PARTS + tl.program_id(0) * SPEC.width
        tl.store(part + columns, tl.sum(d_weight, axis=0), mask=columns < SPEC.width)


@functools.cache
def _spec(width: int, unit_offset: bool) -> Spec:
    block = triton.next_power_of_2(width)
    return Spec(width, block, max(1, TILE // block), unit_offset, warps=min(16, max(4, block // 512)))


def forward(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, unit_offset: bool) -> list[Tensor]:
    results = empty_norm(x, weight, residual, eps, unit_offset)
    spec = _spec(x.shape[-1], unit_offset)
    rows = x.numel() // spec.width
    added, stream = (None, None) if residual is None else (dense(residual), results[1])
    launch(
        norm_kernel, ceil_div(rows, spec.rows), spec, (dense(x), added, dense(weight), results[0], stream), rows, eps
    )
    return results


def backward(
    stream: Tensor, weight: Tensor, d_out: Tensor, d_stream: Tensor | None, eps: float, unit_offset: bool,
    needs_d_weight: bool,
) -> list[Tensor]:  # fmt: skip
    spec, stream = _spec(stream.shape[-1], unit_offset), dense(stream)
    rows = stream.numel() // spec.width
    programs = tiles = ceil_div(rows, spec.rows)
    d_x, parts = stream.new_empty(stream.shape), None
    if needs_d_weight:
        programs = min(tiles, card(stream.device).multiprocessors * BACKWARD_WARPS // spec.warps)
        parts = stream.new_empty((programs, spec.width), dtype=torch.float32)
    tensors = (stream, dense(weight), dense(d_out), None if d_stream is None else dense(d_stream), d_x, parts)
    launch(norm_backward_kernel, programs, spec, tensors, rows, tiles, eps)
    return [d_x] if parts is None else [d_x, parts.sum(0)]
