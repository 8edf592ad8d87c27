"""Rotary embedding of queries and keys in one launch. A program turns every head of one token."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base import RotaryStyle
from ..launching import dense, kernel, launch
from .results import empty_rotary

TILE = 2048  # elements of a half


class Spec(NamedTuple):
    q_heads: int
    k_heads: int
    q_block: int  # heads in a tile
    k_block: int
    dim: int
    half: int  # of the channels that turn
    half_block: int
    rest_block: int  # covers the channels that do not turn; 0 if all do
    unit: int  # Distances between tokens come in this unit, so that loads are known to be aligned.
    transposed: bool
    step: int  # from one pair's first channel to the next one's
    gap: int  # and to its second
    table_width: int
    table_step: int
    table_gap: int
    warps: int = 4
    stages: int = 1


@triton.jit
def _turn(
    source, target, cos_low, cos_high, sin_low, sin_high, HEADS: tl.constexpr, BLOCK: tl.constexpr, SPEC: tl.constexpr
):
    """`source` and `target` point to one token's [HEADS, dim]."""
    channels = tl.arange(0, SPEC.half_block)[None, :]
    for first in tl.static_range(0, HEADS, BLOCK):
        heads = first + tl.arange(0, BLOCK)[:, None]
        offsets, inside = heads * SPEC.dim + channels * SPEC.step, (heads < HEADS) & (channels < SPEC.half)
        low = tl.load(source + offsets, mask=inside, other=0.0).to(tl.float32)
        high = tl.load(source + offsets + SPEC.gap, mask=inside, other=0.0).to(tl.float32)
        tl.store(target + offsets, (low * cos_low - high * sin_low).to(target.dtype.element_ty), mask=inside)
        turned = high * cos_high + low * sin_high
        tl.store(target + offsets + SPEC.gap, turned.to(target.dtype.element_ty), mask=inside)
        if SPEC.rest_block > 0:
            rest = 2 * SPEC.half + tl.arange(0, SPEC.rest_block)[None, :]
            places, kept = heads * SPEC.dim + rest, (heads < HEADS) & (rest < SPEC.dim)
            tl.store(target + places, tl.load(source + places, mask=kept).to(target.dtype.element_ty), mask=kept)


@kernel
def rotary_kernel(
    Q, K, COS, SIN, Q_OUT, K_OUT, q_pitch: tl.int64, k_pitch: tl.int64, table_rows: tl.int32, SPEC: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, SPEC.half_block)[None, :]
    low = (tl.program_id(0) % table_rows).to(tl.int64) * SPEC.table_width + channels * SPEC.table_step
    inside = channels < SPEC.half
    cos_low = tl.load(COS + low, mask=inside, other=0.0).to(tl.float32)
    cos_high = tl.load(COS + low + SPEC.table_gap, mask=inside, other=0.0).to(tl.float32)
    sin_low = tl.load(SIN + low, mask=inside, other=0.0).to(tl.float32)
    sin_high = tl.load(SIN + low + SPEC.table_gap, mask=inside, other=0.0).to(tl.float32)
    if SPEC.transposed:
        sin_low, sin_high = -sin_high, -sin_low
    q, q_out = Q + token * q_pitch * SPEC.unit, Q_OUT + token * (SPEC.q_heads * SPEC.dim)
    _turn(q, q_out, cos_low, cos_high, sin_low, sin_high, SPEC.q_heads, SPEC.q_block, SPEC)
    k, k_out = K + token * k_pitch * SPEC.unit, K_OUT + token * (SPEC.k_heads * SPEC.dim)
    _turn(k, k_out, cos_low, cos_high, sin_low, sin_high, SPEC.k_heads, SPEC.k_block, SPEC)


@functools.cache
def _spec(
    q_heads: int, k_heads: int, dim: int, table_width: int, transposed: bool, interleaved: bool, tables: str
) -> Spec:
    turned = RotaryStyle(interleaved, tables).turned(table_width)
    half_block = triton.next_power_of_2(turned // 2)
    q_block, k_block = (min(triton.next_power_of_2(it), max(1, TILE // half_block)) for it in (q_heads, k_heads))
    rest_block = triton.next_power_of_2(dim - turned) if dim > turned else 0
    unit = math.gcd(dim, 8)
    pairing = (2, 1) if interleaved else (1, turned // 2)
    places = *pairing, table_width, *(pairing if tables == "channels" else (1, 0))
    return Spec(q_heads, k_heads, q_block, k_block, dim, turned // 2, half_block, rest_block, unit, transposed, *places)


def _by_token(x: Tensor, unit: int, token_axis: int) -> tuple[Tensor, int]:
    """As evenly spaced tokens, and their distance in units. A projection's result is not copied."""
    if token_axis == 1:
        (batch, tokens, heads, dim), (batch_stride, token_stride, head_stride, stride) = x.shape, x.stride()
    else:
        (batch, heads, tokens, dim), (batch_stride, head_stride, token_stride, stride) = x.shape, x.stride()
    pitch = token_stride if tokens > 1 else batch_stride if batch > 1 else 0
    is_even = (batch == 1 or batch_stride == tokens * pitch) and (heads == 1 or head_stride == dim) and stride == 1
    if is_even and pitch % unit == 0 and x.data_ptr() % 16 == 0:
        return x, pitch // unit
    return dense(x.transpose(1, token_axis)), heads * dim // unit


def forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, transposed: bool,
    interleaved: bool, tables: str, token_axis: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """On [B, H, T, D] or [B, T, H, D]. The transposed map takes the results' gradients to those of the inputs."""
    results = empty_rotary(q, k, cos, sin, q_dtype, k_dtype, transposed, interleaved, tables, token_axis)
    shape, head_axis, (table_batch, _, table_width) = q.shape, 3 - token_axis, cos.shape
    batch, tokens = shape[0], shape[token_axis]
    spec = _spec(shape[head_axis], k.shape[head_axis], shape[3], table_width, transposed, interleaved, tables)
    (q, q_pitch), (k, k_pitch) = _by_token(q, spec.unit, token_axis), _by_token(k, spec.unit, token_axis)
    tensors = (q, k, dense(cos), dense(sin), *results)
    launch(rotary_kernel, batch * tokens, spec, tensors, q_pitch, k_pitch, table_batch * tokens)
    return results
