"""Linear layers on one row, with the norm before them and the activation or the residual after them.

X is [inner] and a weight [outer, inner]. A program reads `columns` rows of one weight, or of a gate and an up.
From two rows on, cuBLAS is quicker than a Triton kernel on the matrix units.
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


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    kind: str


class Spec(NamedTuple):
    inner: int
    chunk: int  # of X, which its statistics read at once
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
    columns: int
    depth: int
    warps: int = 4
    stages: int = 1


@triton.jit
def _statistics(X, eps, SPEC: tl.constexpr):
    """The mean, or zero, and the inverse of the deviation."""
    INNER: tl.constexpr = SPEC.inner
    CHUNK: tl.constexpr = SPEC.chunk
    FIRST_PASS: tl.constexpr = 0 if SPEC.norm == "layer" else 1
    mean, squares = 0.0, 0.0
    for is_second in tl.static_range(FIRST_PASS, 2):
        for start in tl.static_range(0, INNER, CHUNK):
            steps = start + tl.arange(0, CHUNK)
            x = tl.load(X + steps, mask=steps < INNER, other=0.0).to(tl.float32)
            if is_second:
                x = tl.where(steps < INNER, x - mean, 0.0)
                squares += tl.sum(x * x, 0)
            else:
                mean += tl.sum(x, 0) / INNER
    return mean, tl.rsqrt(squares / INNER + eps)


@triton.jit
def _inputs(X, NORM, NORM_BIAS, steps, mean, inverse, SPEC: tl.constexpr):
    """[1, depth], normed and rounded as the norm's own kernel has it."""
    x = tl.load(X + steps, mask=steps < SPEC.inner, other=0.0)
    if NORM is not None:
        unit = (x.to(tl.float32) - mean) * inverse
        if SPEC.norm == "rms":
            unit = unit.to(x.dtype).to(tl.float32)
        scale = tl.load(NORM + steps, mask=steps < SPEC.inner, other=0.0).to(tl.float32)
        out = unit * (scale + 1.0 if SPEC.norm == "offset" else scale)
        if NORM_BIAS is not None:
            out += tl.load(NORM_BIAS + steps, mask=steps < SPEC.inner, other=0.0).to(tl.float32)
        x = out.to(x.dtype)
    return x.to(tl.float32)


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
    eps: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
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
    columns, steps = tile * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)[None, :]
    starts, is_outer = columns[:, None].to(tl.int64) * INNER, columns[:, None] < width

    gates = _weights(weight + starts, is_outer, steps, SPEC)  # [columns, depth]
    ups = _weights(SECOND + starts, is_outer, steps, SPEC) if SPEC.gated else gates
    await_inputs(SPEC)
    mean, inverse = 0.0, 1.0
    if NORM is not None:
        mean, inverse = _statistics(X, eps, SPEC)
    x = _inputs(X, NORM, NORM_BIAS, steps, mean, inverse, SPEC)
    total, up = gates.to(tl.float32) * x, ups.to(tl.float32) * x
    for start in tl.static_range(DEPTH, INNER, DEPTH):
        x = _inputs(X, NORM, NORM_BIAS, start + steps, mean, inverse, SPEC)
        total += _weights(weight + starts, is_outer, start + steps, SPEC).to(tl.float32) * x
        if SPEC.gated:
            up += _weights(SECOND + starts, is_outer, start + steps, SPEC).to(tl.float32) * x

    total = _rounded(tl.sum(total, 1), bias, columns, columns < width, OUT.dtype.element_ty)
    if SPEC.activates:
        total, _ = activation(total, SPEC)
    if SPEC.gated:
        total *= _rounded(tl.sum(up, 1), p_second_bias, columns, columns < width, OUT.dtype.element_ty)
    if RESIDUAL is not None:
        total += tl.load(RESIDUAL + columns, mask=columns < width, other=0.0).to(tl.float32)
    tl.store(OUT + offset + columns, total.to(OUT.dtype.element_ty), mask=columns < width)


def _tiles(device: torch.device, item_bytes: int, inner: int, gated: bool) -> tuple[int, int]:
    """Columns and depth, as measured on an H100."""
    if card(device) == INTERPRETER:
        return 32, 32
    if inner <= 1024 or inner == 2048:
        return 2 if gated else 4, block_for(inner, 2048 // item_bytes)
    return 2, block_for(inner, 4096 // item_bytes)


@functools.cache
def _spec(
    device: torch.device, item_bytes: int, inner: int, widths: tuple[int, ...], norm: str, act: str | None, gated: bool
) -> Spec:
    kind, (first, second, third) = spec_for(inner, act or "", gated), (*widths, 0, 0)[:3]
    return Spec(
        inner, block_for(inner, 8192), first, second, third, norm, act is not None, gated, kind.erf, kind.cubic,
        kind.power, overlaps(device), *_tiles(device, item_bytes, inner, gated),
    )  # fmt: skip


def project(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], norm: Norm | None = None,
    act: str | None = None, residual: Tensor | None = None,
) -> Sequence[Tensor]:  # fmt: skip
    """Up to three results. With `act` there is one, and a second weight is the up. All have a bias, or none."""
    inner, gated = x.shape[-1], act is not None and len(weights) == 2
    widths = tuple(len(it) for it in weights[: 1 if gated else 3])
    kind = "" if norm is None else norm.kind
    spec = _spec(x.device, x.element_size(), inner, widths, kind, act, gated)
    out = x.new_empty(*x.shape[:-1], sum(widths))
    absent = [None] * (3 - len(weights))
    given = x, *(norm or (None, None))[:2], *weights, *absent, *biases, *absent, residual
    tensors = tuple(None if it is None else dense(it) for it in given)
    programs = sum(ceil_div(it, spec.columns) for it in widths)
    launch(project_kernel, programs, spec, (*tensors, out), 0.0 if norm is None else norm.eps)
    return out.split_with_sizes(widths, -1)
