"""Gated linear attention's derivatives by its plain sides: by x, which is the usual output, and by y.

PAIRS is [tokens, all heads, CHUNK]: each token's weight of the tokens in its chunk, scaled.
"""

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
from .patterns import SINCE_START, TO_BORDER, UNTIL_END, in_upper_half, pattern
from .slots import find_slot


@triton.jit
def _load_gates(GATES, i_token, left, i_head, i_m_block, SPEC: tl.constexpr):
    return summable(load_chunk(GATES, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m), SPEC)


@triton.jit
def _reader(A, gates, PATTERNS, i_token, left, i_own, i_m_block, scale, SPEC: tl.constexpr):
    """What each token takes from the state at the chunk's start."""
    b_a = load_chunk(A, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated, SPEC.block_m)
    return operand(b_a.to(tl.float32) * decay(pattern(PATTERNS, SINCE_START), gates) * scale, SPEC)


@triton.jit
def _pairs(A, B, gates, PATTERNS, p_bonus, i_token, left, i_own, i_m_block, SPEC: tl.constexpr):
    """[CHUNK, CHUNK], lower triangular."""
    i_head = i_own // SPEC.group
    b_a = load_chunk(A, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated, SPEC.block_m)
    b_b = load_chunk(B, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
    b_own = tl.sum(b_a.to(tl.float32) * b_b.to(tl.float32) * load_bonus(p_bonus, i_head, i_m_block, SPEC), 1)
    i_later, i_earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    b_pairs = tl.where(i_earlier == i_later, b_own[:, None], 0.0)
    for level in range(LEVELS):
        b_decay = decay(pattern(PATTERNS, TO_BORDER + level), gates)
        b_sides = operand(load_sides(A, B, in_upper_half(level), i_token, left, i_own, i_m_block, SPEC) * b_decay, SPEC)
        # This also overwrites the pairs of wider levels, but those come later.
        m_level = i_earlier < (i_later >> level << level)
        b_pairs = tl.where(m_level, product(b_sides, tl.trans(b_sides), None, SPEC), b_pairs)
    return b_pairs


@kernel
def by_x_kernel(
    A, B, GATES, PATTERNS, Y, STATES, OUT, PAIRS, p_bonus, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32,
    scale: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program has one chunk of one of all the heads. It writes PAIRS, if present."""
    i_slot, i_own = tl.program_id(0) // SPEC.all_heads, tl.program_id(0) % SPEC.all_heads
    i_head = i_own // SPEC.group
    _, start, length, i_chunk = find_slot(p_cu_seqlens, sequences, tokens, i_slot, CHUNK)
    i_token, left = start + i_chunk * CHUNK, length - i_chunk * CHUNK
    if left > 0:
        b_pairs = tl.full([CHUNK, CHUNK], 0.0, tl.float32)
        b_reader = operand(tl.full([CHUNK, SPEC.block_m], 0.0, tl.float32), SPEC)
        for i_m_block in range(SPEC.m_blocks):
            gates = _load_gates(GATES, i_token, left, i_head, i_m_block, SPEC)
            if SPEC.m_blocks == 1:
                b_reader = _reader(A, gates, PATTERNS, i_token, left, i_own, 0, scale, SPEC)
            b_pairs += _pairs(A, B, gates, PATTERNS, p_bonus, i_token, left, i_own, i_m_block, SPEC)
        b_weights = operand(b_pairs * scale, SPEC)
        if PAIRS is not None:
            store_chunk(PAIRS, b_weights, i_token, left, i_own, 0, SPEC.all_heads, CHUNK)

        i_state = i_slot.to(tl.int64) * SPEC.heads + i_head
        for i_d_block in range(SPEC.d_blocks):
            b_y = load_chunk(Y, i_token, left, i_head, i_d_block, SPEC.heads, SPEC.plain, SPEC.block_d)
            b_out = product(b_weights, b_y, None, SPEC)
            for i_m_block in range(SPEC.m_blocks):
                if SPEC.m_blocks > 1:
                    gates = _load_gates(GATES, i_token, left, i_head, i_m_block, SPEC)
                    b_reader = _reader(A, gates, PATTERNS, i_token, left, i_own, i_m_block, scale, SPEC)
                b_out = wide_product(b_reader, load_state(STATES, i_state, i_m_block, i_d_block, SPEC), b_out, SPEC)
            store_chunk(OUT, b_out, i_token, left, i_own, i_d_block, SPEC.all_heads, SPEC.plain)


@triton.jit
def _writer(B, GATES, PATTERNS, i_token, left, i_head, i_m_block, SPEC: tl.constexpr):
    """What each token has added to the state by the chunk's end, per unit of y."""
    b_b = load_chunk(B, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
    gates = _load_gates(GATES, i_token, left, i_head, i_m_block, SPEC)
    return operand(b_b.to(tl.float32) * decay(pattern(PATTERNS, UNTIL_END), gates), SPEC)


@kernel
def by_y_kernel(
    B, GATES, PATTERNS, X, D_STATES, PAIRS, OUT, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, SPEC: tl.constexpr
):
    """A program has one chunk of one head of y, and sums over the group of heads that read it."""
    i_slot, i_head = tl.program_id(0) // SPEC.heads, tl.program_id(0) % SPEC.heads
    _, start, length, i_chunk = find_slot(p_cu_seqlens, sequences, tokens, i_slot, CHUNK)
    i_token, left = start + i_chunk * CHUNK, length - i_chunk * CHUNK
    if left > 0:
        if SPEC.m_blocks == 1:
            b_writer = _writer(B, GATES, PATTERNS, i_token, left, i_head, 0, SPEC)
        if SPEC.group == 1:
            b_weights = load_chunk(PAIRS, i_token, left, i_head, 0, SPEC.heads, CHUNK, CHUNK)
        i_state = i_slot.to(tl.int64) * SPEC.heads + i_head
        for i_d_block in range(SPEC.d_blocks):
            b_out = tl.full([CHUNK, SPEC.block_d], 0.0, tl.float32)
            for i_member in range(SPEC.group):
                i_own = i_head * SPEC.group + i_member
                if SPEC.group > 1:
                    b_weights = load_chunk(PAIRS, i_token, left, i_own, 0, SPEC.all_heads, CHUNK, CHUNK)
                b_x = load_chunk(X, i_token, left, i_own, i_d_block, SPEC.all_heads, SPEC.plain, SPEC.block_d)
                b_out = product(tl.trans(b_weights), b_x, b_out, SPEC)
            for i_m_block in range(SPEC.m_blocks):
                if SPEC.m_blocks > 1:
                    b_writer = _writer(B, GATES, PATTERNS, i_token, left, i_head, i_m_block, SPEC)
                b_out = wide_product(b_writer, load_state(D_STATES, i_state, i_m_block, i_d_block, SPEC), b_out, SPEC)
            store_chunk(OUT, b_out, i_token, left, i_head, i_d_block, SPEC.heads, SPEC.plain)
