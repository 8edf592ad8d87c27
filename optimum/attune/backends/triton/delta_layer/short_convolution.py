"""The short causal convolution and its SiLU. X is [tokens, C], and the three results each have some of its channels."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import ceil_div, dense, kernel, launch
from ..recurrences.slots import find_slot


class Spec(NamedTuple):
    first: int  # the results' widths
    second: int
    third: int
    channels: int
    size: int  # W
    block: int  # of channels
    blocks: int  # in the three results together
    rows: int  # tokens in a tile
    span: int  # tokens for a program
    warps: int = 4
    stages: int = 1


@triton.jit
def _find_tile(FIRST, SECOND, THIRD, p_cu_seqlens, sequences, tokens, SPEC: tl.constexpr):
    """Return pointers into its result, that one's width, channels of X, their mask, and where its tokens lie."""
    i_block, i_slot = tl.program_id(0) % SPEC.blocks, tl.program_id(0) // SPEC.blocks
    FIRSTS: tl.constexpr = (SPEC.first + SPEC.block - 1) // SPEC.block
    SECONDS: tl.constexpr = FIRSTS + (SPEC.second + SPEC.block - 1) // SPEC.block
    is_first, is_third = i_block < FIRSTS, i_block >= SECONDS
    i_within = (i_block - tl.where(is_first, 0, tl.where(is_third, SECONDS, FIRSTS))) * SPEC.block
    i_within += tl.arange(0, SPEC.block)[None, :]
    width = tl.where(is_first, SPEC.first, tl.where(is_third, SPEC.third, SPEC.second))
    i_c = tl.where(is_first, 0, tl.where(is_third, SPEC.first + SPEC.second, SPEC.first)) + i_within
    p_result = tl.where(is_first, FIRST, tl.where(is_third, THIRD, SECOND)) + i_within
    _, start, length, i_span = find_slot(p_cu_seqlens, sequences, tokens, i_slot, SPEC.span)
    return p_result, width, i_c, i_within < width, start, length, i_span * SPEC.span


@triton.jit
def _load_tokens(p_row, width, m_c, i_t, length):
    """Zero outside the sequence, whose first row is at `p_row`."""
    m_tile = (i_t >= 0) & (i_t < length) & m_c
    return tl.load(p_row + i_t.to(tl.int64) * width, mask=m_tile, other=0.0).to(tl.float32)


@triton.jit
def _load_weights(WEIGHT, i_c, m_c, SIZE: tl.constexpr):
    weights = ()
    for i_tap in tl.static_range(SIZE):
        weights += (tl.load(WEIGHT + i_c * SIZE + i_tap, mask=m_c, other=0.0).to(tl.float32),)
    return weights


@kernel
def convolution_kernel(
    X, WEIGHT, FIRST, SECOND, THIRD, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, SPEC: tl.constexpr
):
    SIZE: tl.constexpr = SPEC.size
    p_out, width, i_c, m_c, start, length, i_first = _find_tile(
        FIRST, SECOND, THIRD, p_cu_seqlens, sequences, tokens, SPEC
    )
    p_x, weights = X + start * SPEC.channels + i_c, _load_weights(WEIGHT, i_c, m_c, SIZE)
    for i_row in range(i_first, tl.minimum(i_first + SPEC.span, length), SPEC.rows):
        i_t = i_row + tl.arange(0, SPEC.rows)[:, None]
        b_sum = tl.full([SPEC.rows, SPEC.block], 0.0, tl.float32)
        for i_tap in tl.static_range(SIZE):
            b_sum += _load_tokens(p_x, SPEC.channels, m_c, i_t + (i_tap + 1 - SIZE), length) * weights[i_tap]
        tl.store(p_out + (start + i_t) * width, b_sum * tl.sigmoid(b_sum), mask=(i_t < length) & m_c)


@kernel
def convolution_backward_kernel(
    X, WEIGHT, D_FIRST, D_SECOND, D_THIRD, D_X, D_WEIGHT_PARTS, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """A token's gradient needs the sums of the W tokens that saw it, made anew. D_WEIGHT_PARTS: [slots, C, W]."""
    SIZE: tl.constexpr = SPEC.size
    p_d_out, width, i_c, m_c, start, length, i_first = _find_tile(
        D_FIRST, D_SECOND, D_THIRD, p_cu_seqlens, sequences, tokens, SPEC
    )
    p_x, weights = X + start * SPEC.channels + i_c, _load_weights(WEIGHT, i_c, m_c, SIZE)
    d_weights = ()
    for _ in tl.static_range(SIZE):
        d_weights += (tl.full([SPEC.rows, SPEC.block], 0.0, tl.float32),)
    for i_row in range(i_first, tl.minimum(i_first + SPEC.span, length), SPEC.rows):
        i_t = i_row + tl.arange(0, SPEC.rows)[:, None]
        around = ()
        for i_shift in tl.static_range(1 - SIZE, SIZE):
            around += (_load_tokens(p_x, SPEC.channels, m_c, i_t + i_shift, length),)
        b_d_x, updated = tl.full([SPEC.rows, SPEC.block], 0.0, tl.float32), ()
        for i_own in tl.static_range(SIZE):  # the tap through which the token SIZE - 1 - i_own later sees this one
            b_d_sum = _load_tokens(p_d_out + start * width, width, m_c, i_t + (SIZE - 1 - i_own), length)
            b_sum = tl.full([SPEC.rows, SPEC.block], 0.0, tl.float32)
            for i_tap in tl.static_range(SIZE):
                b_sum += around[SIZE - 1 - i_own + i_tap] * weights[i_tap]
            b_sigmoid = tl.sigmoid(b_sum)
            b_d_sum *= b_sigmoid * (1 + b_sum * (1 - b_sigmoid))
            b_d_x += b_d_sum * weights[i_own]
            updated += (d_weights[i_own] + b_d_sum * around[SIZE - 1],)
        d_weights = updated
        tl.store(D_X + (start + i_t) * SPEC.channels + i_c, b_d_x, mask=(i_t < length) & m_c)
    p_part = D_WEIGHT_PARTS + ((tl.program_id(0) // SPEC.blocks).to(tl.int64) * SPEC.channels + i_c) * SIZE
    for i_tap in tl.static_range(SIZE):
        tl.store(p_part + i_tap, tl.sum(d_weights[i_tap], 0, keep_dims=True), mask=m_c)


BLOCK = 128
FORWARD_TILING, BACKWARD_TILING = (16, 32), (4, 64)  # rows, span


@functools.cache
def _spec(widths: tuple[int, int, int], size: int, tiling: tuple[int, int]) -> Spec:
    return Spec(*widths, sum(widths), size, BLOCK, sum(ceil_div(width, BLOCK) for width in widths), *tiling)


def _layout(x: Tensor, cu_seqlens: Tensor | None, span: int) -> tuple[int, Tensor | None, int, int]:
    """The slots that `find_slot` tells apart, and its arguments."""
    batch, tokens, _ = x.shape
    if cu_seqlens is None:
        return batch * ceil_div(tokens, span), None, batch, tokens
    return tokens // span + len(cu_seqlens) - 1, cu_seqlens.contiguous(), len(cu_seqlens) - 1, tokens


def forward(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, *widths: int) -> list[Tensor]:
    spec, results = _spec(widths, weight.shape[1], FORWARD_TILING), [x.new_empty(*x.shape[:2], it) for it in widths]
    slots, cu_seqlens, *sizes = _layout(x, cu_seqlens, spec.span)
    launch(convolution_kernel, slots * spec.blocks, spec, (dense(x), dense(weight), *results, cu_seqlens), *sizes)
    return results


def backward(
    d_results: list[Tensor], x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, *widths: int
) -> list[Tensor]:
    spec = _spec(widths, weight.shape[1], BACKWARD_TILING)
    slots, cu_seqlens, *sizes = _layout(x, cu_seqlens, spec.span)
    d_x, parts = x.new_empty(x.shape), x.new_empty(slots, *weight.shape, dtype=torch.float32)
    tensors = (*map(dense, (x, weight, *d_results)), d_x, parts, cu_seqlens)
    launch(convolution_backward_kernel, slots * spec.blocks, spec, tensors, *sizes)
    return [d_x, parts.sum(dim=0).to(weight.dtype)]
