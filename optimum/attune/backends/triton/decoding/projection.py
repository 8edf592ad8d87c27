"""Linear layers on a few rows, with the norm before them and the activation or the residual after them.

X is [rows, inner] and a weight [outer, inner]. A program reads `columns` rows of one weight, or of a gate and an up.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import INTERPRETER, block_for, card, ceil_div, dense, kernel, launch
from ..layers.glu import activation, spec_for
from .overlap import await_inputs, overlaps

MOST_ROWS = 16  # One tile of a matrix product. With more, cuBLAS is quicker.


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    kind: str


class Spec(NamedTuple):
    inner: int
    chunk: int  # of a row, which its statistics read at once
    first: int  # the results' widths, side by side
    second: int
    third: int
    norm: str
    activates: bool
    gated: bool  # The second weight is the up, and gives no result of its own.
    erf: bool
    cubic: bool
    power: int
    overlaps: bool
    rows: int  # of a tile; 1 needs no matrix unit
    columns: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _statistics(X, rows, row_count, eps, SPEC: tl.constexpr):
    """Each row's mean, or zero, and the inverse of its deviation: [rows, 1]."""
    INNER: tl.constexpr = SPEC.inner
    CHUNK: tl.constexpr = SPEC.chunk
    FIRST_PASS: tl.constexpr = 0 if SPEC.norm == "layer" else 1
    ROWS: tl.constexpr = SPEC.rows
    mean = tl.zeros([ROWS, 1], tl.float32)
    squares = mean
    for is_second in tl.static_range(FIRST_PASS, 2):
        for start in tl.static_range(0, INNER, CHUNK):
            steps = start + tl.arange(0, CHUNK)[None, :]
            inside = (rows < row_count) & (steps < SPEC.inner)
            x = tl.load(X + rows * SPEC.inner + steps, mask=inside, other=0.0).to(tl.float32)
            if is_second:
                x = tl.where(inside, x - mean, 0.0)
                squares += tl.sum(x * x, 1, keep_dims=True)
            else:
                mean += tl.sum(x, 1, keep_dims=True) / SPEC.inner
    return mean, tl.rsqrt(squares / SPEC.inner + eps)


@triton.jit
def _inputs(X, NORM, NORM_BIAS, rows, row_count, steps, mean, inverse, SPEC: tl.constexpr):
    """[rows, depth], normed and rounded as the norm's own kernel has it."""
    x = tl.load(X + rows * SPEC.inner + steps, mask=(rows < row_count) & (steps < SPEC.inner), other=0.0)
    if NORM is not None:
        unit = (x.to(tl.float32) - mean) * inverse
        if SPEC.norm == "rms":
            unit = unit.to(x.dtype).to(tl.float32)
        scale = tl.load(NORM + steps, mask=steps < SPEC.inner, other=0.0).to(tl.float32)
        out = unit * (scale + 1.0 if SPEC.norm == "offset" else scale)
        if NORM_BIAS is not None:
            out += tl.load(NORM_BIAS + steps, mask=steps < SPEC.inner, other=0.0).to(tl.float32)
        x = out.to(x.dtype)
    return x


@triton.jit
def _weights(starts, is_column, steps, SPEC: tl.constexpr):
    return tl.load(starts + steps, mask=is_column & (steps < SPEC.inner), other=0.0, eviction_policy="evict_first")


@triton.jit
def _rounded(total, BIAS, columns, is_column, DTYPE: tl.constexpr):
    if BIAS is not None:
        total += tl.load(BIAS + columns, mask=is_column, other=0.0).to(tl.float32)
    return total.to(DTYPE).to(tl.float32)


@kernel
def project_kernel(
    X, NORM, NORM_BIAS, FIRST, SECOND, THIRD, p_first_bias, p_second_bias, p_third_bias, RESIDUAL, OUT,
    row_count: tl.int32, eps: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    ROWS: tl.constexpr = SPEC.rows
    COLUMNS: tl.constexpr = SPEC.columns
    DEPTH: tl.constexpr = SPEC.depth
    INNER: tl.constexpr = SPEC.inner
    FIRST_TILES: tl.constexpr = (SPEC.first + COLUMNS - 1) // COLUMNS
    SECOND_TILES: tl.constexpr = (SPEC.second + COLUMNS - 1) // COLUMNS
    tile, weight, bias = tl.program_id(0), FIRST, p_first_bias
    width, offset = tl.full([], SPEC.first, tl.int32), tl.zeros([], tl.int32)
    if SPEC.second > 0:  # noqa: SIM102  (decided when compiling)
        if tile >= FIRST_TILES:
            tile, weight, width, offset = tile - FIRST_TILES, SECOND, width * 0 + SPEC.second, width
            if p_first_bias is not None:
                bias = p_second_bias
            if SPEC.third > 0:  # noqa: SIM102
                if tile >= SECOND_TILES:
                    tile, weight, width, offset = tile - SECOND_TILES, THIRD, width * 0 + SPEC.third, offset + width
                    if p_first_bias is not None:
                        bias = p_third_bias
    outer = tile * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    starts, is_outer = outer.to(tl.int64) * SPEC.inner, outer < width
    rows, steps = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]

    if ROWS == 1:
        gates = _weights(weight + starts, is_outer, steps, SPEC)  # [columns, depth]
        ups = _weights(SECOND + starts, is_outer, steps, SPEC) if SPEC.gated else gates
    await_inputs(SPEC)
    mean, inverse = 0.0, 1.0
    if NORM is not None:
        mean, inverse = _statistics(X, rows, row_count, eps, SPEC)
    if ROWS == 1:
        x = _inputs(X, NORM, NORM_BIAS, rows, row_count, steps, mean, inverse, SPEC).to(tl.float32)
        total, up = gates.to(tl.float32) * x, ups.to(tl.float32) * x
        for start in tl.static_range(DEPTH, INNER, DEPTH):
            x = _inputs(X, NORM, NORM_BIAS, rows, row_count, start + steps, mean, inverse, SPEC).to(tl.float32)
            total += _weights(weight + starts, is_outer, start + steps, SPEC).to(tl.float32) * x
            if SPEC.gated:
                up += _weights(SECOND + starts, is_outer, start + steps, SPEC).to(tl.float32) * x
        total, up = tl.sum(total, 1)[None, :], tl.sum(up, 1)[None, :]
    else:
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        up = total
        for start in range(0, SPEC.inner, DEPTH):
            x = _inputs(X, NORM, NORM_BIAS, rows, row_count, start + steps, mean, inverse, SPEC)
            gates = _weights(weight + starts, is_outer, start + steps, SPEC)
            total = tl.dot(x, tl.trans(gates), total, input_precision="ieee")
            if SPEC.gated:
                ups = _weights(SECOND + starts, is_outer, start + steps, SPEC)
                up = tl.dot(x, tl.trans(ups), up, input_precision="ieee")

    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = _rounded(total, bias, columns, columns < width, OUT.dtype.element_ty)
    if SPEC.activates:
        total, _ = activation(total, SPEC)
    if SPEC.gated:
        total *= _rounded(up, p_second_bias, columns, columns < width, OUT.dtype.element_ty)
    places = rows * (SPEC.first + SPEC.second + SPEC.third) + offset + columns
    inside = (rows < row_count) & (columns < width)
    if RESIDUAL is not None:
        total += tl.load(RESIDUAL + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(OUT + places, total.to(OUT.dtype.element_ty), mask=inside)


def _tiles(device: torch.device, item_bytes: int, inner: int, outer: int, gated: bool, rows: int) -> tuple[int, ...]:
    """Columns, depth, warps and stages."""
    if card(device) == INTERPRETER:
        return 32, 32, 4, 1
    if rows > 1:
        return 16 if outer < 8192 else 32, block_for(inner, 512 // item_bytes), 4, 3
    return 2 if gated else 4, block_for(inner, 4096 // item_bytes), 4, 1


@functools.cache
def _spec(
    device: torch.device, item_bytes: int, inner: int, widths: tuple[int, ...], norm: str, act: str | None, gated: bool,
    rows: int,
) -> Spec:  # fmt: skip
    kind = spec_for(inner, act or "", gated)
    return Spec(
        inner, block_for(inner, 16_384 // rows), *(*widths, 0, 0)[:3], norm, act is not None, gated, kind.erf,
        kind.cubic, kind.power, overlaps(device), rows, *_tiles(device, item_bytes, inner, sum(widths), gated, rows),
    )  # fmt: skip


def project(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm | None = None,
    act: str | None = None, residual: Tensor | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """Up to three results. With `act` there is one, and a second weight is the up. All have a bias, or none."""
    inner, gated = x.shape[-1], act is not None and len(weights) == 2
    rows, widths = x.numel() // inner, tuple(len(it) for it in weights[: 1 if gated else 3])
    kind = "" if norm is None else norm.kind
    spec = _spec(x.device, x.element_size(), inner, widths, kind, act, gated, 1 if rows == 1 else MOST_ROWS)
    out = x.new_empty(*x.shape[:-1], sum(widths))
    absent = [None] * (3 - len(weights))
    given = x, *(norm or (None, None))[:2], *weights, *absent, *biases, *absent, residual
    tensors = tuple(None if it is None else dense(it) for it in given)
    programs = sum(ceil_div(it, spec.columns) for it in widths)
    launch(project_kernel, programs, spec, (*tensors, out), rows, 0.0 if norm is None else norm.eps)
    return out.split_with_sizes(widths, -1)
