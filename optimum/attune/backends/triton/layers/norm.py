"""RMSNorm and LayerNorm with the residual add. Tensors are [rows, width], and a tile holds whole rows."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import card, ceil_div, dense, kernel, launch
from .results import dense_like, empty_norm
from .sums import column_sums

TILE = 2048  # elements, unless one row is longer
BACKWARD_WARPS = 16  # on each multiprocessor: as many as their registers allow


class Spec(NamedTuple):
    width: int
    block: int
    rows: int
    unit_offset: bool
    rounds_twice: bool
    centres: bool
    sums: int  # of the gradients of the weight and the bias, how many are wanted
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


@triton.jit
def _centred(x, inside, SPEC: tl.constexpr):
    if SPEC.centres:
        x = tl.where(inside, x - (tl.sum(x, axis=1) / SPEC.width)[:, None], 0.0)
    return x


@kernel
def norm_kernel(X, RESIDUAL, WEIGHT, BIAS, OUT, STREAM, row_count: tl.int64, eps: tl.float32, SPEC: tl.constexpr):
    columns = tl.arange(0, SPEC.block)
    offsets, inside = _tile(tl.program_id(0), row_count, columns, SPEC)
    scale = _scale(WEIGHT, columns, SPEC)
    stream = tl.load(X + offsets, mask=inside, other=0.0)  # [rows, block]
    if RESIDUAL is not None:
        residual = tl.load(RESIDUAL + offsets, mask=inside, other=0.0)
        stream = (stream.to(tl.float32) + residual.to(tl.float32)).to(STREAM.dtype.element_ty)
        tl.store(STREAM + offsets, stream, mask=inside)
    wide = _centred(stream.to(tl.float32), inside, SPEC)
    unit = wide * tl.rsqrt(tl.sum(wide * wide, axis=1) / SPEC.width + eps)[:, None]
    if SPEC.rounds_twice:
        unit = unit.to(stream.dtype).to(tl.float32)
    out = unit * scale
    if BIAS is not None:
        out += tl.load(BIAS + columns, mask=columns < SPEC.width, other=0.0).to(tl.float32)[None, :]
    tl.store(OUT + offsets, out.to(OUT.dtype.element_ty), mask=inside)


@kernel
def norm_backward_kernel(
    STREAM, WEIGHT, D_OUT, D_STREAM, D_X, D_WEIGHT_PARTS, row_count: tl.int64, tiles: tl.int32, eps: tl.float32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """A program sums the parameters' gradients over its tiles, in a fixed order, into [programs, sums, width]."""
    columns = tl.arange(0, SPEC.block)
    scale = _scale(WEIGHT, columns, SPEC)
    ROWS: tl.constexpr = SPEC.rows
    BLOCK: tl.constexpr = SPEC.block
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    d_bias = tl.zeros([ROWS, BLOCK], tl.float32)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        offsets, inside = _tile(index, row_count, columns, SPEC)
        stream = _centred(tl.load(STREAM + offsets, mask=inside, other=0.0).to(tl.float32), inside, SPEC)
        d_out = tl.load(D_OUT + offsets, mask=inside, other=0.0).to(tl.float32)
        if D_STREAM is not None:
            d_stream = tl.load(D_STREAM + offsets, mask=inside, other=0.0)
        inverse = tl.rsqrt(tl.sum(stream * stream, axis=1) / SPEC.width + eps)[:, None]
        unit = tl.where(inside, stream * inverse, 0.0)  # With eps = 0, a row past the end is 0 * inf.
        d_unit = _centred(d_out * scale, inside, SPEC)
        d_x = (d_unit - unit * (tl.sum(d_unit * unit, axis=1) / SPEC.width)[:, None]) * inverse
        if D_STREAM is not None:
            d_x += d_stream.to(tl.float32)
        tl.store(D_X + offsets, d_x.to(D_X.dtype.element_ty), mask=inside)
        if D_WEIGHT_PARTS is not None:
            d_weight += d_out * unit
        if SPEC.sums == 2:
            d_bias += d_out
    if D_WEIGHT_PARTS is not None:
        part = D_WEIGHT_PARTS + tl.program_id(0) * (SPEC.sums * SPEC.width)
        tl.store(part + columns, tl.sum(d_weight, axis=0), mask=columns < SPEC.width)
        if SPEC.sums == 2:
            tl.store(part + SPEC.width + columns, tl.sum(d_bias, axis=0), mask=columns < SPEC.width)


@functools.cache
def _spec(width: int, kind: str, sums: int) -> Spec:
    block = triton.next_power_of_2(width)
    traits = kind == "offset", kind == "rms", kind == "layer"
    return Spec(width, block, max(1, TILE // block), *traits, sums, warps=min(16, max(4, block // 512)))


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, eps: float, kind: str, wide: bool
) -> list[Tensor]:
    results = empty_norm(x, weight, bias, residual, eps, kind, wide)
    spec = _spec(x.shape[-1], kind, 0)
    rows = x.numel() // spec.width
    added, stream = (None, None) if residual is None else (dense(residual), results[1])
    tensors = (dense(x), added, dense(weight), None if bias is None else dense(bias), results[0], stream)
    launch(norm_kernel, ceil_div(rows, spec.rows), spec, tensors, rows, eps)
    return results


def backward(
    stream: Tensor, weight: Tensor, d_out: Tensor, d_stream: Tensor | None, eps: float, kind: str, sums: int
) -> list[Tensor]:
    spec, stream = _spec(stream.shape[-1], kind, sums), dense(stream)
    rows = stream.numel() // spec.width
    programs = tiles = ceil_div(rows, spec.rows)
    d_x, parts = dense_like(stream), None
    if sums:
        programs = min(tiles, card(stream.device).multiprocessors * BACKWARD_WARPS // spec.warps)
        parts = stream.new_empty(programs, sums, spec.width, dtype=torch.float32)
    tensors = (stream, dense(weight), dense(d_out), None if d_stream is None else dense(d_stream), d_x, parts)
    launch(norm_backward_kernel, programs, spec, tensors, rows, tiles, eps)
    return [d_x] if parts is None else [d_x, column_sums(parts, weight.dtype)]
