"""The gradients of q, k, g and beta, for all chunks at once, from what the two walks left.

A gate's gradient is the sum over the paths that cross it: from the state or an earlier token, to the next state or a
token that is not earlier. Nothing is added that must cancel, so a gate of -inf gets exactly 0.
"""

import triton
import triton.language as tl

from ...launching import kernel
from ..slots import find_slot
from .tiles import (
    COARSE_LOG,
    FINE_LOG,
    K_NORM,
    K_READS,
    K_UNTIL,
    K_WRITES,
    Q_NORM,
    Q_READS,
    SINCE,
    factors,
    gates_at,
    last_factor,
    load_gates,
    load_keys,
    load_values,
    pair_decays,
    product,
    remainder,
    state_at,
    store_keys,
)


@triton.jit
def _load_state(p_states, i_lane, i_v, SPEC: tl.constexpr):
    p_tile, m_tile = state_at(p_states, i_lane, i_v, True, SPEC)
    return tl.load(p_tile, mask=m_tile, other=0.0)


@triton.jit
def _row_products(b_left, b_right):
    return tl.sum(b_left.to(tl.float32) * b_right.to(tl.float32), 1)


@triton.jit
def _diagonal(b_values):
    i_t = tl.arange(0, b_values.shape[0])
    return tl.where(i_t[:, None] == i_t[None, :], b_values[:, None], 0.0)


@kernel
def gradients_kernel(
    Q, K, p_beta, FACTORS, ERRORS, STATES, D_OUT, D_V, D_STATES, D_Q, D_K, p_d_g, p_d_beta, p_cu_seqlens,
    sequences: tl.int32, tokens: tl.int32, scale: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program has one value head of one chunk. D_Q and D_K are [tokens, Hv, K].

    Every vector is loaded where it is used, and q and k stay in shared memory, so that the registers suffice.
    """
    i_lane, i_head = tl.program_id(0).to(tl.int64), tl.program_id(0) % SPEC.value_heads
    _, start, length, i_chunk = find_slot(
        p_cu_seqlens, sequences, tokens, tl.program_id(0) // SPEC.value_heads, SPEC.chunk
    )
    i_token, left = start + i_chunk * SPEC.chunk, length - i_chunk * SPEC.chunk
    if left > 0:
        b_q, b_k = load_keys(Q, i_token, left, i_head, SPEC), load_keys(K, i_token, left, i_head, SPEC)
        b_by_q = tl.full([SPEC.chunk, SPEC.chunk], 0.0, tl.float32)  # [i, j]: i reads j by its query
        b_by_k = tl.full([SPEC.chunk, SPEC.chunk], 0.0, tl.float32)  # or by its key
        b_state_to_q = tl.full([SPEC.chunk], 0.0, tl.float32)
        b_state_to_k = tl.full([SPEC.chunk], 0.0, tl.float32)
        b_to_state = tl.full([SPEC.chunk], 0.0, tl.float32)
        b_across = tl.full([SPEC.block_v], 0.0, tl.float32)
        for i_v in range(0, SPEC.value_dim, SPEC.block_v):
            b_errors = load_values(ERRORS, i_token, left, i_head, i_v, SPEC)
            b_d_out = load_values(D_OUT, i_token, left, i_head, i_v, SPEC)
            b_d_v = load_values(D_V, i_token, left, i_head, i_v, SPEC)
            b_state, b_d_state = _load_state(STATES, i_lane, i_v, SPEC), _load_state(D_STATES, i_lane, i_v, SPEC)
            b_across += _row_products(b_state, b_d_state)
            b_state_to_q += _row_products(product(b_q, tl.trans(b_state), None, SPEC), b_d_out)
            b_state_to_k -= _row_products(product(b_k, tl.trans(b_state), None, SPEC), b_d_v)
            b_to_state += _row_products(product(b_k, tl.trans(b_d_state), None, SPEC), b_errors)
            b_by_q = product(b_d_out, tl.trans(b_errors), b_by_q, SPEC)
            b_by_k = product(b_d_v, tl.trans(b_errors), b_by_k, SPEC)

        i_t = tl.arange(0, SPEC.chunk)
        m_not_earlier = i_t[:, None] >= i_t[None, :]
        b_q_norm, b_k_norm = factors(FACTORS, i_lane, Q_NORM, SPEC), factors(FACTORS, i_lane, K_NORM, SPEC)
        b_beta = load_gates(p_beta, i_token, left, i_head, SPEC)
        b_decays = pair_decays(factors(FACTORS, i_lane, COARSE_LOG, SPEC), factors(FACTORS, i_lane, FINE_LOG, SPEC))
        b_decays *= b_k_norm[None, :]
        b_by_q *= b_decays * (b_q_norm * scale)[:, None]
        b_by_k *= tl.where(i_t[:, None] > i_t[None, :], b_decays, 0.0) * -b_k_norm[:, None]
        b_d_qk = (b_by_q * b_beta[None, :]).to(b_k.dtype)
        b_d_kk = (b_by_k * b_beta[None, :]).to(b_k.dtype)
        b_by_q *= product(b_q, tl.trans(b_k), None, SPEC)
        b_by_k *= product(b_k, tl.trans(b_k), None, SPEC)

        b_state_to_q *= factors(FACTORS, i_lane, Q_READS, SPEC)
        b_state_to_k *= factors(FACTORS, i_lane, K_READS, SPEC)
        b_to_state *= factors(FACTORS, i_lane, K_UNTIL, SPEC)
        b_along_q = b_state_to_q + tl.sum(b_by_q * b_beta[None, :], 1)
        b_along_k = b_state_to_k + tl.sum(b_by_k * b_beta[None, :], 1)
        b_paths = b_by_q + b_by_k
        b_d_beta = tl.sum(b_paths, 0) + b_to_state
        b_along_k += b_d_beta * b_beta
        # [i, t]: the paths that cross gate t and end at token i, or if that is earlier, start there.
        b_paths, b_is_earlier = b_paths * b_beta[None, :], (~m_not_earlier).to(b_k.dtype)
        b_crossing = product(b_paths, b_is_earlier, None, SPEC)
        if SPEC.half:  # With parallel keys, the paths alternate in sign.
            b_crossing = product(remainder(b_paths, b_k.dtype), b_is_earlier, b_crossing, SPEC)
        b_crossing += (b_state_to_q + b_state_to_k)[:, None]
        b_d_g = tl.sum(tl.where(m_not_earlier, b_crossing, (b_to_state * b_beta)[:, None]), 0)
        b_d_g += tl.sum(b_across) * last_factor(FACTORS, i_lane, SINCE, SPEC)
        p_gates, m_gates = gates_at(p_d_g, i_token, left, i_head, SPEC)
        tl.store(p_gates, b_d_g, mask=m_gates)
        tl.store(gates_at(p_d_beta, i_token, left, i_head, SPEC)[0], b_d_beta, mask=m_gates)

        b_d_k = product(tl.trans(b_d_qk), b_q, None, SPEC)
        b_d_k = product(tl.trans(b_d_kk), b_k, b_d_k, SPEC)
        b_d_q = product(b_d_qk, b_k, None, SPEC)
        if SPEC.normalizes:  # The part of a gradient that lies along its row would only change the row's length.
            b_d_kk = (b_d_kk.to(tl.float32) - _diagonal(b_along_k * b_k_norm * b_k_norm)).to(b_k.dtype)
            b_d_q = product(_diagonal(-b_along_q * b_q_norm * b_q_norm), b_q, b_d_q, SPEC)
        b_d_k = product(b_d_kk, b_k, b_d_k, SPEC)
        b_q_reads = factors(FACTORS, i_lane, Q_READS, SPEC)[:, None]
        b_k_reads = factors(FACTORS, i_lane, K_READS, SPEC)[:, None]
        b_k_writes = factors(FACTORS, i_lane, K_WRITES, SPEC)[:, None]
        for i_v in range(0, SPEC.value_dim, SPEC.block_v):
            b_errors = load_values(ERRORS, i_token, left, i_head, i_v, SPEC)
            b_d_out = load_values(D_OUT, i_token, left, i_head, i_v, SPEC)
            b_d_v = load_values(D_V, i_token, left, i_head, i_v, SPEC)
            b_state, b_d_state = _load_state(STATES, i_lane, i_v, SPEC), _load_state(D_STATES, i_lane, i_v, SPEC)
            b_d_q = product(b_d_out * b_q_reads, b_state, b_d_q, SPEC)
            b_d_k = product(b_d_v * -b_k_reads, b_state, b_d_k, SPEC)
            b_d_k = product(b_errors * b_k_writes, b_d_state, b_d_k, SPEC)
        store_keys(D_Q, b_d_q, i_token, left, i_head, SPEC)
        store_keys(D_K, b_d_k, i_token, left, i_head, SPEC)
