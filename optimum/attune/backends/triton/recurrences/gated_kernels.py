"""Gated linear attention's derivatives by its gated sides a and b, and by the gates."""

import triton
import triton.language as tl

from ..launching import kernel
from .chunks import (
    CHUNK,
    LEVELS,
    decay,
    load_bonus,
    load_chunk,
    load_sides,
    load_state,
    operand,
    product,
    store_chunk,
    summable,
    wide_product,
)
from .patterns import ACROSS_BORDER, SINCE_START, TO_BORDER, UNTIL_END, in_upper_half, pattern
from .slots import exp, find_slot


@triton.jit
def _diagonal(b_square):
    """[CHUNK, 1]"""
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :], b_square, 0.0), 1)[:, None]


@triton.jit
def _to_gates(b_ranges, b_d_log, b_d_gates, SPEC: tl.constexpr):
    """Hand the gradient of each range's sum to the gates in it."""
    return wide_product(tl.trans(b_ranges), b_d_log, b_d_gates, SPEC)


@triton.jit
def _softmax(b_scores):
    b_weights = exp(b_scores - tl.max(b_scores, 1)[:, None])
    return b_weights * (1.0 / tl.sum(b_weights, 1))[:, None]


@triton.jit
def _through_softmax(b_weights, b_d_weights):
    """The weights were rounded, so they add up to nearly 1; or to 0 in a row past the end."""
    b_mean = tl.sum(b_weights * b_d_weights, 1) / tl.maximum(tl.sum(b_weights, 1), 0.5)
    return b_weights * (b_d_weights - b_mean[:, None])


@kernel
def by_a_kernel(
    B, GATES, PATTERNS, X, Y, STATES, OUT, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, scale: tl.float32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """gsa's scores, or their `softmax`. A program has one block of channels in one chunk of one of all the heads."""
    i_m_block, i_lane = tl.program_id(0) % SPEC.m_blocks, tl.program_id(0) // SPEC.m_blocks
    i_slot, i_own = i_lane // SPEC.all_heads, i_lane % SPEC.all_heads
    i_head = i_own // SPEC.group
    _, start, length, i_chunk = find_slot(p_cu_seqlens, sequences, tokens, i_slot, CHUNK)
    i_token, left = start + i_chunk * CHUNK, length - i_chunk * CHUNK
    if left > 0:
        b_b = load_chunk(B, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
        b_g = load_chunk(GATES, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
        i_state = i_slot.to(tl.int64) * SPEC.heads + i_head
        b_dots = tl.full([CHUNK, CHUNK], 0.0, tl.float32)
        b_out = tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32)
        for i_d_block in range(SPEC.d_blocks):
            b_x = load_chunk(X, i_token, left, i_own, i_d_block, SPEC.all_heads, SPEC.plain, SPEC.block_d)
            b_y = load_chunk(Y, i_token, left, i_head, i_d_block, SPEC.heads, SPEC.plain, SPEC.block_d)
            b_dots = product(b_x, tl.trans(b_y), b_dots, SPEC)
            b_out = wide_product(b_x, tl.trans(load_state(STATES, i_state, i_m_block, i_d_block, SPEC)), b_out, SPEC)

        gates = summable(b_g, SPEC)
        b_out = b_out * decay(pattern(PATTERNS, SINCE_START), gates) + _diagonal(b_dots) * b_b.to(tl.float32)
        b_earlier = operand(tl.where(tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :], b_dots, 0.0), SPEC)
        for level in range(LEVELS):
            b_decay = decay(pattern(PATTERNS, TO_BORDER + level), gates)
            b_level = b_earlier * pattern(PATTERNS, ACROSS_BORDER + level)
            b_out += b_decay * product(b_level, b_b.to(tl.float32) * b_decay, None, SPEC)
        b_out *= scale
        if SPEC.softmax:
            b_out = _softmax(tl.where(tl.arange(0, SPEC.block_m)[None, :] < SPEC.gated, b_out, float("-inf")))
        store_chunk(OUT, b_out, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated)


@kernel
def by_gated_kernel(
    A, B, GATES, PATTERNS, X, Y, STATES, D_STATES, D_A, D_B, D_GATES, OTHER_D_B, OTHER_D_GATES, D_BONUS, p_bonus,
    p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, scale: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program has one block of channels in one chunk of one head of b, and sums over the group that reads it.

    The OTHER gradients, if present, are added. D_BONUS is float32 [chunks, heads, M], each chunk's share.
    If a is a `softmax`, D_A is the gradient of its scores.
    A gate's gradient sums only terms that hold its decay as a factor, so it is as accurate as it is small.
    """
    i_m_block, i_lane = tl.program_id(0) % SPEC.m_blocks, tl.program_id(0) // SPEC.m_blocks
    i_slot, i_head = i_lane // SPEC.heads, i_lane % SPEC.heads
    _, start, length, i_chunk = find_slot(p_cu_seqlens, sequences, tokens, i_slot, CHUNK)
    i_token, left = start + i_chunk * CHUNK, length - i_chunk * CHUNK
    i_state = i_lane.to(tl.int64)
    b_d_bonus = tl.full([SPEC.block_m], 0.0, tl.float32)
    if left > 0:
        b_b = load_chunk(B, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
        b_g = load_chunk(GATES, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
        b_chunk_decay, gates = exp(tl.sum(b_g.to(tl.float32), 0)), summable(b_g, SPEC)
        b_d_b = tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32)
        b_d_gates = tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32)
        for i_member in range(SPEC.group):
            i_own = i_head * SPEC.group + i_member
            b_a = load_chunk(A, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated, SPEC.block_m)
            b_dots = tl.full([CHUNK, CHUNK], 0.0, tl.float32)
            b_d_a = tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32)
            b_d_written = tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32)
            b_d_chunk_decay = tl.full([SPEC.block_m], 0.0, tl.float32)
            for i_d_block in range(SPEC.d_blocks):
                b_x = load_chunk(X, i_token, left, i_own, i_d_block, SPEC.all_heads, SPEC.plain, SPEC.block_d)
                b_y = load_chunk(Y, i_token, left, i_head, i_d_block, SPEC.heads, SPEC.plain, SPEC.block_d)
                b_state = load_state(STATES, i_state, i_m_block, i_d_block, SPEC)
                b_d_state = load_state(D_STATES, i_state, i_m_block, i_d_block, SPEC)
                b_dots = product(b_x, tl.trans(b_y), b_dots, SPEC)
                b_d_a = wide_product(b_x, tl.trans(b_state), b_d_a, SPEC)
                b_d_written = wide_product(b_y, tl.trans(b_d_state), b_d_written, SPEC)
                b_d_chunk_decay += tl.sum(b_state.to(tl.float32) * b_d_state.to(tl.float32), 1)

            # Pairs with one token, or both, in another chunk.
            if SPEC.group == 1 or i_member == 0:
                b_until_end = pattern(PATTERNS, UNTIL_END)
                b_d_b = b_d_written * decay(b_until_end, gates)
                b_d_gates += (b_d_chunk_decay * b_chunk_decay)[None, :]
                b_d_gates = _to_gates(b_until_end, b_d_b * b_b.to(tl.float32), b_d_gates, SPEC)
            b_since_start = pattern(PATTERNS, SINCE_START)
            b_d_a *= decay(b_since_start, gates) * scale
            b_d_gates = _to_gates(b_since_start, b_d_a * b_a.to(tl.float32), b_d_gates, SPEC)

            # Each token with itself.
            b_own, b_bonus = _diagonal(b_dots) * scale, load_bonus(p_bonus, i_head, i_m_block, SPEC)
            b_d_a += b_own * b_bonus * b_b.to(tl.float32)
            b_d_b += b_own * b_bonus * b_a.to(tl.float32)
            if D_BONUS is not None:
                b_d_bonus += tl.sum(b_own * b_a.to(tl.float32) * b_b.to(tl.float32), 0)

            # At a level each token is on one side only, so one symmetric product serves both a and b.
            b_rounded = operand(b_dots * scale, SPEC)
            m_earlier = tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :]
            b_symmetric = tl.where(m_earlier, b_rounded, tl.trans(b_rounded))
            for level in range(LEVELS):
                b_ranges, m_upper = pattern(PATTERNS, TO_BORDER + level), in_upper_half(level)
                b_decay = decay(b_ranges, gates)
                b_sides = load_sides(A, B, m_upper, i_token, left, i_own, i_m_block, SPEC)
                b_level = b_symmetric * pattern(PATTERNS, ACROSS_BORDER + level)
                b_d_sides = b_decay * product(b_level, b_sides * b_decay, None, SPEC)
                b_d_a += tl.where(m_upper, 1.0, 0.0) * b_d_sides
                b_d_b += tl.where(m_upper, 0.0, 1.0) * b_d_sides
                b_d_gates = _to_gates(b_ranges, b_d_sides * b_sides, b_d_gates, SPEC)
            if D_A is not None:
                if SPEC.softmax:
                    b_a = load_chunk(A, i_token, left, i_own, 0, SPEC.all_heads, SPEC.gated, SPEC.block_m)
                    b_d_a = _through_softmax(b_a.to(tl.float32), b_d_a)
                store_chunk(D_A, b_d_a, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated)

        if OTHER_D_B is not None:
            b_d_b += load_chunk(OTHER_D_B, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
            b_d_gates += load_chunk(
                OTHER_D_GATES, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m
            )
        store_chunk(D_B, b_d_b, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated)
        store_chunk(D_GATES, b_d_gates, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated)
    if D_BONUS is not None:
        i_m = i_m_block * SPEC.block_m + tl.arange(0, SPEC.block_m)
        tl.store(D_BONUS + i_state * SPEC.gated + i_m, b_d_bonus, mask=i_m < SPEC.gated)
