"""The walks along a sequence: forward with the state, and back with its gradient. `tiles.py` has the formulas.

A program has one block of one head's values. It holds everything transposed, with the values' channels as rows: each
product then takes its left side from the registers where the last one left it, and its right side from memory.
"""

import triton
import triton.language as tl

from ...launching import kernel
from ..slots import first_slot, sequence_span, when
from .tiles import (
    K_READS,
    K_WRITES,
    Q_READS,
    SINCE,
    factors_at,
    inverse_at,
    last_factor,
    load_keys,
    load_values,
    pairs_at,
    product,
    state_at,
    store_values,
)


@triton.jit
def _find_walk(p_cu_seqlens, tokens, SPEC: tl.constexpr):
    """Return (index of the caller's state, head, first channel, first token, length, the first chunk's lane)."""
    i_state, i_v = tl.program_id(0) // SPEC.v_blocks, tl.program_id(0) % SPEC.v_blocks * SPEC.block_v
    i_sequence, i_head = i_state // SPEC.value_heads, i_state % SPEC.value_heads
    start, length = sequence_span(p_cu_seqlens, tokens, i_sequence)
    i_lane = first_slot(p_cu_seqlens, tokens, i_sequence, start, SPEC.chunk) * SPEC.value_heads + i_head
    return i_state.to(tl.int64), i_head, i_v, start, length, i_lane


@triton.jit
def _by_token(FACTORS, i_lane, ROW: tl.constexpr, SPEC: tl.constexpr):
    return tl.load(factors_at(FACTORS, i_lane, ROW, SPEC))[None, :]


@kernel
def walk_kernel(
    Q, K, V, INVERSES, SCORES, FACTORS, OUT, ERRORS, STATES, INITIAL, FINAL, p_cu_seqlens, tokens: tl.int32,
    has_initial: tl.int32, has_final: tl.int32, SPEC: tl.constexpr,
):  # fmt: skip
    """ERRORS, like V, and STATES, [chunks, Hv, V, K] before each chunk, are for the backward pass or are None."""
    i_state, i_head, i_v, start, length, i_first_lane = _find_walk(p_cu_seqlens, tokens, SPEC)
    p_edge, m_edge = state_at(INITIAL, i_state, i_v, False, SPEC)
    b_state = tl.load(p_edge, mask=when(has_initial != 0, m_edge), other=0.0)  # [block_v, block_k]
    for i_chunk in range(tl.cdiv(length, SPEC.chunk)):
        i_token, left = start + i_chunk * SPEC.chunk, length - i_chunk * SPEC.chunk
        i_lane = i_first_lane + i_chunk * SPEC.value_heads
        decay = last_factor(FACTORS, i_lane, SINCE, SPEC)
        b_q, b_k = load_keys(Q, i_token, left, i_head, SPEC), load_keys(K, i_token, left, i_head, SPEC)
        b_v = tl.trans(load_values(V, i_token, left, i_head, i_v, SPEC))  # [block_v, C]
        b_before = b_state.to(b_k.dtype)
        if STATES is not None:
            p_state, m_state = state_at(STATES, i_lane, i_v, True, SPEC)
            tl.store(p_state, b_before, mask=m_state)

        b_k_reads = _by_token(FACTORS, i_lane, K_READS, SPEC)
        b_q_reads = _by_token(FACTORS, i_lane, Q_READS, SPEC)
        b_inverse = tl.trans(tl.load(inverse_at(INVERSES, i_lane, 0, SPEC)))
        b_known = product(b_before, tl.trans(b_k), None, SPEC) * -b_k_reads
        b_known = b_known.to(b_k.dtype)
        b_out = product(b_before, tl.trans(b_q), None, SPEC) * b_q_reads
        b_errors = product(b_known, b_inverse, product(b_v, b_inverse, None, SPEC), SPEC)
        if SPEC.half:
            b_remainder = tl.trans(tl.load(inverse_at(INVERSES, i_lane, 1, SPEC)))
            b_errors = product(b_known, b_remainder, product(b_v, b_remainder, b_errors, SPEC), SPEC)
        b_out = product(b_errors, tl.trans(tl.load(pairs_at(SCORES, i_lane, SPEC))), b_out, SPEC)
        store_values(OUT, tl.trans(b_out.to(b_k.dtype)), i_token, left, i_head, i_v, SPEC)
        if ERRORS is not None:
            store_values(ERRORS, tl.trans(b_errors.to(b_k.dtype)), i_token, left, i_head, i_v, SPEC)
        b_state = product(b_errors * _by_token(FACTORS, i_lane, K_WRITES, SPEC), b_k, b_state * decay, SPEC)
    if has_final != 0:
        p_final, m_final = state_at(FINAL, i_state, i_v, False, SPEC)
        tl.store(p_final, b_state, mask=m_final)


@kernel
def walk_back_kernel(
    Q, K, D_OUT, INVERSES, SCORES, FACTORS, D_V, D_STATES, D_FINAL, D_INITIAL, p_cu_seqlens, tokens: tl.int32,
    has_final: tl.int32, has_initial: tl.int32, SPEC: tl.constexpr,
):  # fmt: skip
    """D_STATES, [chunks, Hv, V, K], gets the gradient of the state after each chunk."""
    i_state, i_head, i_v, start, length, i_first_lane = _find_walk(p_cu_seqlens, tokens, SPEC)
    p_edge, m_edge = state_at(D_FINAL, i_state, i_v, False, SPEC)
    b_d_state = tl.load(p_edge, mask=when(has_final != 0, m_edge), other=0.0)  # [block_v, block_k]
    chunks = tl.cdiv(length, SPEC.chunk)
    for i_walked in range(chunks):
        i_chunk = chunks - 1 - i_walked
        i_token, left = start + i_chunk * SPEC.chunk, length - i_chunk * SPEC.chunk
        i_lane = i_first_lane + i_chunk * SPEC.value_heads
        decay = last_factor(FACTORS, i_lane, SINCE, SPEC)
        b_q, b_k = load_keys(Q, i_token, left, i_head, SPEC), load_keys(K, i_token, left, i_head, SPEC)
        b_d_out = tl.trans(load_values(D_OUT, i_token, left, i_head, i_v, SPEC))  # [block_v, C]
        b_after = b_d_state.to(b_k.dtype)
        p_state, m_state = state_at(D_STATES, i_lane, i_v, True, SPEC)
        tl.store(p_state, b_after, mask=m_state)

        b_d_errors = product(b_after, tl.trans(b_k), None, SPEC) * _by_token(FACTORS, i_lane, K_WRITES, SPEC)
        b_d_errors = product(b_d_out, tl.load(pairs_at(SCORES, i_lane, SPEC)), b_d_errors, SPEC)
        b_read = b_d_out.to(tl.float32) * _by_token(FACTORS, i_lane, Q_READS, SPEC)
        b_d_state = product(b_read, b_q, b_d_state * decay, SPEC)
        b_d_v = product(b_d_errors, tl.load(inverse_at(INVERSES, i_lane, 0, SPEC)), None, SPEC)
        if SPEC.half:
            b_d_v = product(b_d_errors, tl.load(inverse_at(INVERSES, i_lane, 1, SPEC)), b_d_v, SPEC)
        b_d_state = product(b_d_v * -_by_token(FACTORS, i_lane, K_READS, SPEC), b_k, b_d_state, SPEC)
        store_values(D_V, tl.trans(b_d_v.to(b_k.dtype)), i_token, left, i_head, i_v, SPEC)
    if has_initial != 0:
        p_initial, m_initial = state_at(D_INITIAL, i_state, i_v, False, SPEC)
        tl.store(p_initial, b_d_state, mask=m_initial)
