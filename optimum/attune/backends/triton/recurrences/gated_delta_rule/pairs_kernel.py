"""All that a chunk can know without the state: its inverse, its scores and its factors. `tiles.py` defines them."""

import triton
import triton.language as tl

from ...launching import kernel
from ..slots import find_slot
from .tiles import (
    COARSE_LOG,
    EPS,
    FINE_LOG,
    K_NORM,
    K_READS,
    K_UNTIL,
    K_WRITES,
    Q_NORM,
    Q_READS,
    SINCE,
    factors_at,
    inverse_at,
    load_gates,
    load_keys,
    pair_decays,
    pairs_at,
    product,
    remainder,
)


@triton.jit
def running_logs(b_g):
    """Two parts that add up to log2(since), so that a weak gate after a strong one is not lost in their difference.

    The coarse part counts 256ths, and its sums are exact. 2^-256 is 0 in float32, as is the decay of any lower gate.
    """
    b_log = tl.where(b_g < -177.5, -256.0, b_g) * tl.where(b_g < -177.5, 1.0, 1.4426950408889634)
    b_coarse = tl.ceil(b_log * 256) * (1 / 256)
    return tl.cumsum(b_coarse, 0), tl.cumsum(b_log - b_coarse, 0)


@triton.jit
def _inverse_norms(b_rows, SPEC: tl.constexpr):
    if SPEC.normalizes:
        b_norms = tl.rsqrt(tl.sum(b_rows.to(tl.float32) * b_rows.to(tl.float32), 1) + EPS)
    else:
        b_norms = tl.full([SPEC.chunk], 1.0, tl.float32)
    return b_norms


@triton.jit
def _invert(b_lower, REFINES: tl.constexpr, SPEC: tl.constexpr):
    """(I + b_lower)^-1, by doubling the size of its finished diagonal blocks.

    Each step multiplies parts of the answer, which lie within [-2, 2] even for parallel keys, where powers of
    `b_lower` would overflow. So float16 has the range for them, and three more bits than bfloat16. A result that is
    float16 itself has no bits to spare, and is refined by a step of Newton's method.
    """
    dtype: tl.constexpr = tl.float16 if SPEC.half else tl.float32
    i_t = tl.arange(0, SPEC.chunk)
    i_apart = i_t[:, None] ^ i_t[None, :]  # Its highest bit is the size of the largest blocks that part i from j.
    b_inverse = tl.where(i_apart == 0, 1.0, tl.where(i_apart == 1, -b_lower, 0.0))
    b_negated = (-b_lower).to(dtype)
    for i_level in range(1, SPEC.levels):
        b_blocks = b_inverse.to(dtype)
        b_corners = tl.where(i_apart >> i_level == 1, product(b_blocks, b_negated, None, SPEC), 0.0)
        b_inverse = product(b_corners, b_blocks, b_inverse, SPEC)
    if REFINES:
        b_blocks = b_inverse.to(dtype)
        b_residual = product(b_negated, b_blocks, tl.where(i_apart == 0, 1.0, 0.0) - b_blocks.to(tl.float32), SPEC)
        b_residual = product(-b_lower - b_negated.to(tl.float32), b_blocks, b_residual, SPEC)
        b_inverse = product(b_blocks, b_residual.to(dtype), b_blocks.to(tl.float32), SPEC)
    return b_inverse


@kernel
def pairs_kernel(
    Q, K, p_g, p_beta, INVERSES, SCORES, FACTORS, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32,
    scale: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program has one value head of one chunk. INVERSES: [chunks, Hv, terms, C, C]; SCORES has one term."""
    i_lane, i_head = tl.program_id(0).to(tl.int64), tl.program_id(0) % SPEC.value_heads
    _, start, length, i_chunk = find_slot(
        p_cu_seqlens, sequences, tokens, tl.program_id(0) // SPEC.value_heads, SPEC.chunk
    )
    i_token, left = start + i_chunk * SPEC.chunk, length - i_chunk * SPEC.chunk
    if left > 0:
        b_q, b_k = load_keys(Q, i_token, left, i_head, SPEC), load_keys(K, i_token, left, i_head, SPEC)
        b_beta = load_gates(p_beta, i_token, left, i_head, SPEC)
        b_coarse, b_fine = running_logs(load_gates(p_g, i_token, left, i_head, SPEC))
        b_q_norm, b_k_norm = _inverse_norms(b_q, SPEC), _inverse_norms(b_k, SPEC)
        tl.store(factors_at(FACTORS, i_lane, COARSE_LOG, SPEC), b_coarse)
        tl.store(factors_at(FACTORS, i_lane, FINE_LOG, SPEC), b_fine)
        tl.store(factors_at(FACTORS, i_lane, Q_NORM, SPEC), b_q_norm)
        tl.store(factors_at(FACTORS, i_lane, K_NORM, SPEC), b_k_norm)

        i_t = tl.arange(0, SPEC.chunk)
        m_last = i_t == SPEC.chunk - 1
        coarse, fine = tl.sum(tl.where(m_last, b_coarse, 0.0)), tl.sum(tl.where(m_last, b_fine, 0.0))
        b_since, b_until = tl.exp2(b_coarse + b_fine), tl.exp2((coarse - b_coarse) + (fine - b_fine))
        tl.store(factors_at(FACTORS, i_lane, SINCE, SPEC), b_since)
        tl.store(factors_at(FACTORS, i_lane, Q_READS, SPEC), b_since * b_q_norm * scale)
        tl.store(factors_at(FACTORS, i_lane, K_READS, SPEC), b_since * b_k_norm)
        tl.store(factors_at(FACTORS, i_lane, K_UNTIL, SPEC), b_until * b_k_norm)
        tl.store(factors_at(FACTORS, i_lane, K_WRITES, SPEC), b_until * b_beta * b_k_norm)

        b_weights = pair_decays(b_coarse, b_fine) * (b_beta * b_k_norm)[None, :]
        b_scores = product(b_q, tl.trans(b_k), None, SPEC) * b_weights * (b_q_norm * scale)[:, None]
        tl.store(pairs_at(SCORES, i_lane, SPEC), b_scores.to(b_k.dtype))
        b_lower = product(b_k, tl.trans(b_k), None, SPEC) * b_weights * b_k_norm[:, None]
        b_inverse = _invert(tl.where(i_t[:, None] > i_t[None, :], b_lower, 0.0), b_k.dtype == tl.float16, SPEC)
        tl.store(inverse_at(INVERSES, i_lane, 0, SPEC), b_inverse.to(b_k.dtype))
        if SPEC.half:
            tl.store(inverse_at(INVERSES, i_lane, 1, SPEC), remainder(b_inverse, b_k.dtype))
