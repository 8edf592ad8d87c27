"""The gated RMS norm. Tensors are [rows, width], and a tile holds whole rows."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import card, ceil_div, dense, kernel, launch

TILE = 2048  # elements, unless one row is longer
PROGRAMS_PER_MULTIPROCESSOR = 4  # in the backward pass


class Spec(NamedTuple):
    width: int
    block: int
    rows: int
    is_silu: bool  # or else a sigmoid
    warps: int
    stages: int = 1


@triton.jit
def activated(b_gate, SPEC: tl.constexpr):
    return b_gate * tl.sigmoid(b_gate) if SPEC.is_silu else tl.sigmoid(b_gate)


@triton.jit
def _load_tile(X, GATE, i_tile, row_count, eps, SPEC: tl.constexpr):
    """Return its offsets, its mask, the normalised rows, their inverse norms and the gate."""
    i_rows = tl.cast(i_tile, tl.int64) * SPEC.rows + tl.arange(0, SPEC.rows)[:, None]
    i_columns = tl.arange(0, SPEC.block)[None, :]
    i_at, m_tile = i_rows * SPEC.width + i_columns, (i_rows < row_count) & (i_columns < SPEC.width)
    b_x = tl.load(X + i_at, mask=m_tile, other=0.0).to(tl.float32)
    b_gate = tl.load(GATE + i_at, mask=m_tile, other=0.0).to(tl.float32)
    b_inverse = tl.rsqrt(tl.sum(b_x * b_x, 1, keep_dims=True) / SPEC.width + eps)
    return i_at, m_tile, tl.where(m_tile, b_x * b_inverse, 0.0), b_inverse, b_gate


@triton.jit
def _load_weight(WEIGHT, SPEC: tl.constexpr):
    i_columns = tl.arange(0, SPEC.block)[None, :]
    return tl.load(WEIGHT + i_columns, mask=i_columns < SPEC.width, other=0.0).to(tl.float32)


@kernel
def gated_norm_kernel(X, GATE, WEIGHT, OUT, row_count: tl.int64, eps: tl.float32, SPEC: tl.constexpr):
    i_at, m_tile, b_unit, _, b_gate = _load_tile(X, GATE, tl.program_id(0), row_count, eps, SPEC)
    tl.store(OUT + i_at, b_unit * _load_weight(WEIGHT, SPEC) * activated(b_gate, SPEC), mask=m_tile)


@kernel
def gated_norm_backward_kernel(
    X, GATE, WEIGHT, D_OUT, D_X, D_GATE, D_WEIGHT_PARTS, row_count: tl.int64, tiles: tl.int32, eps: tl.float32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """A program sums the weight's gradient over its tiles, in a fixed order, into [programs, width]."""
    b_weight, b_d_weight = _load_weight(WEIGHT, SPEC), tl.full([SPEC.rows, SPEC.block], 0.0, tl.float32)
    for i_tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        i_at, m_tile, b_unit, b_inverse, b_gate = _load_tile(X, GATE, i_tile, row_count, eps, SPEC)
        b_d_out, b_sigmoid = tl.load(D_OUT + i_at, mask=m_tile, other=0.0).to(tl.float32), tl.sigmoid(b_gate)
        b_slope = b_sigmoid * (1 + b_gate * (1 - b_sigmoid) if SPEC.is_silu else 1 - b_sigmoid)
        tl.store(D_GATE + i_at, b_d_out * b_unit * b_weight * b_slope, mask=m_tile)
        b_d_scaled = b_d_out * activated(b_gate, SPEC)
        b_d_weight += b_d_scaled * b_unit
        b_along = tl.sum(b_d_scaled * b_weight * b_unit, 1, keep_dims=True) / SPEC.width
        tl.store(D_X + i_at, (b_d_scaled * b_weight - b_unit * b_along) * b_inverse, mask=m_tile)
    i_columns = tl.arange(0, SPEC.block)
    p_part = D_WEIGHT_PARTS + tl.program_id(0) * SPEC.width + i_columns
    tl.store(p_part, tl.sum(b_d_weight, 0), mask=i_columns < SPEC.width)


@functools.cache
def _spec(width: int, activation: str) -> Spec:
    block = triton.next_power_of_2(width)
    return Spec(width, block, max(1, TILE // block), activation == "silu", warps=min(16, max(4, block // 512)))


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str) -> list[Tensor]:
    spec, out = _spec(x.shape[-1], activation), x.new_empty(x.shape)
    rows = x.numel() // spec.width
    launch(gated_norm_kernel, ceil_div(rows, spec.rows), spec, (dense(x), dense(gate), dense(weight), out), rows, eps)
    return [out]


def backward(
    d_results: list[Tensor], x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str
) -> list[Tensor]:
    spec, d_x, d_gate = _spec(x.shape[-1], activation), x.new_empty(x.shape), gate.new_empty(x.shape)
    rows = x.numel() // spec.width
    tiles = ceil_div(rows, spec.rows)
    programs = min(tiles, card(x.device).multiprocessors * PROGRAMS_PER_MULTIPROCESSOR)
    parts = x.new_empty(programs, spec.width, dtype=torch.float32)
    tensors = (*map(dense, (x, gate, weight, *d_results)), d_x, d_gate, parts)
    launch(gated_norm_backward_kernel, programs, spec, tensors, rows, tiles, eps)
    return [d_x, d_gate, parts.sum(dim=0).to(weight.dtype)]
