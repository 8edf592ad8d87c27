"""The kernel in which a program owns a block of keys and walks over the queries: the gradients of k, v and bias.

Tiles are [keys, queries], so that both accumulating products take their left operand from registers.
Inputs are laid out as in `query_kernels`; d_k [B, Tk, Hkv, D] and d_v [B, Tk, Hkv, Dv] are contiguous.
"""

import triton
import triton.language as tl

from ..launching import kernel
from ..packing import find_sequence
from .scores import dropout_gain, dropout_keys, final_scores, kept, load_bias, weights_again
from .tiles import (
    band,
    count_tiles,
    edge_start,
    load_rows,
    load_tile,
    place_program,
    row_pointers,
    store_rows,
)


@triton.jit
def _load_stats(stats, i_lane, i_first, SPEC: tl.constexpr):
    """(lse, what it has lost, out . d_out) of a tile's queries."""
    descriptor, p_stats, lane_rows, start = stats
    if SPEC.tma:
        b_stats = descriptor.load([i_lane, SPEC.row_stats * (start + i_first)])
    else:
        p_first = p_stats + SPEC.row_stats * (i_lane.to(tl.int64) * lane_rows + start + i_first)
        b_stats = tl.load(p_first + tl.arange(0, SPEC.row_stats * SPEC.block_m))
    if SPEC.bias:
        b_even, b_odd = tl.split(b_stats.reshape(SPEC.block_m, 2, 2))
        b_lse, b_lost = tl.split(b_even)
        b_delta, _ = tl.split(b_odd)
        b_lost = b_lost[None, :]
    else:
        b_lse, b_delta = tl.split(b_stats.reshape(SPEC.block_m, 2))
        b_lost = 0.0
    return b_lse, b_lost, b_delta


@triton.jit
def _query_tile(
    b_d_k, b_d_v, i_first, i_head, context, EDGE: tl.constexpr, BIAS_GRADIENT: tl.constexpr, SPEC: tl.constexpr
):
    """Add one head's tile of queries to d_k [N, D] and d_v [N, Dv].

    A key's row depends on no other key, so padding keys need no mask here: their rows are dropped at the end.
    """
    keys, queries, scalars, bias = context
    b_k, b_v, i_k, m_keys = keys
    q_source, d_out_source, stats, i_batch, heads, q_tokens, start, q_len, offset, seed = queries
    scale, softcap, dropout, behind, ahead = scalars
    p_bias, bias_stride_h, bias_stride_q, p_d_bias, d_bias_stride_h, d_bias_stride_q = bias
    i_q = i_first + tl.arange(0, SPEC.block_m)
    i_token = start + i_first
    m_queries = i_q < q_len
    m_rows = m_queries if EDGE else None

    b_q = load_tile(q_source, i_batch, i_head, i_token, m_rows, SPEC.block_m, SPEC.head_dim, SPEC.block_d, SPEC)
    b_d_out = load_tile(
        d_out_source, i_batch, i_head, i_token, m_rows, SPEC.block_m, SPEC.value_dim, SPEC.block_dv, SPEC
    )
    i_lane = i_batch * heads + i_head
    b_lse, b_lost, b_delta = _load_stats(stats, i_lane, i_first, SPEC)
    b_qk = tl.dot(b_k, tl.trans(b_q), input_precision=SPEC.precision)
    b_d_weights = tl.dot(b_v, tl.trans(b_d_out), input_precision=SPEC.precision)

    m_visible = None
    if EDGE and (SPEC.causal or SPEC.window):
        i_m = tl.arange(0, SPEC.block_m)[None, :]
        i_level = (i_k - offset - i_first)[:, None]  # the query, within the tile, at each key's position
        m_visible = i_m >= i_level - ahead
        if SPEC.window:
            m_visible &= i_m <= i_level + behind
    if SPEC.bias:
        p_bias_rows = p_bias + i_head * bias_stride_h
        if SPEC.bias_per_query:
            p_bias_rows += (start + i_q)[None, :] * bias_stride_q
    b_bias = (
        load_bias(p_bias_rows, (start + i_k)[:, None], m_queries[None, :], m_keys[:, None], SPEC) if SPEC.bias else None
    )
    b_scores, b_slope = final_scores(b_qk, scale, softcap, b_bias, m_visible, SPEC)
    b_weights = weights_again(b_scores, b_lse[None, :], b_lost, SPEC)
    b_applied = b_weights
    if SPEC.dropout:
        b_row_keys = dropout_keys(seed, i_lane.to(tl.int64) * q_tokens + start + i_q)
        m_kept = kept(b_row_keys[None, :], (start + i_k)[:, None], dropout)
        b_applied = tl.where(m_kept, b_weights, 0.0)
        b_d_weights = tl.where(m_kept, b_d_weights * dropout_gain(dropout), 0.0)
    b_d_v = tl.dot(b_applied.to(b_v.dtype), b_d_out, b_d_v, input_precision=SPEC.precision)
    b_d_scores = b_weights * (b_d_weights - b_delta[None, :])
    b_d_qk = (b_d_scores * b_slope).to(b_k.dtype)
    b_d_k = tl.dot(b_d_qk, b_q, b_d_k, input_precision=SPEC.precision)

    if BIAS_GRADIENT:
        p_d_bias_keys = p_d_bias + i_head * d_bias_stride_h + (start + i_k)
        if SPEC.bias_per_query:
            p_d_bias_tile = p_d_bias_keys[:, None] + (start + i_q)[None, :] * d_bias_stride_q
            tl.atomic_add(p_d_bias_tile, b_d_scores, mask=m_keys[:, None] & m_queries[None, :], sem="relaxed")
        else:
            tl.atomic_add(p_d_bias_keys, tl.sum(b_d_scores, 1), mask=m_keys, sem="relaxed")
            tl.debug_barrier()  # Keeps this program's additions to one address in order.
    return b_d_k, b_d_v


@kernel
def key_block_kernel(
    Q, q_stride_b: tl.int64, q_stride_t: tl.int64, q_stride_h: tl.int64,
    K, k_stride_b: tl.int64, k_stride_t: tl.int64, k_stride_h: tl.int64,
    V, v_stride_b: tl.int64, v_stride_t: tl.int64, v_stride_h: tl.int64,
    p_bias, bias_stride_b: tl.int64, bias_stride_h: tl.int64, bias_stride_q: tl.int64,
    p_key_mask, p_cu_seqlens, p_seed,
    batch: tl.int32, heads: tl.int32, q_tokens: tl.int32, k_tokens: tl.int32, sequences: tl.int32,
    behind: tl.int32, ahead: tl.int32, scale, softcap, dropout,
    D_OUT, d_out_stride_b: tl.int64, d_out_stride_t: tl.int64, d_out_stride_h: tl.int64,
    Q_TMA, D_OUT_TMA, ROW_STATS_TMA, ROW_STATS, stat_blocks: tl.int32, D_K, D_V,
    D_BIAS, d_bias_stride_b: tl.int64, d_bias_stride_h: tl.int64, d_bias_stride_q: tl.int64,
    blocks: tl.int32, section: tl.int32, first_program: tl.int32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Reads the query kernel's ROW_STATS. Writes D_K and D_V, and adds to D_BIAS (float32, zeroed) unless None."""
    scale, softcap, dropout = tl.cast(scale, tl.float32), tl.cast(softcap, tl.float32), tl.cast(dropout, tl.float32)
    kv_heads = heads // SPEC.group
    i_lane, i_block = place_program(first_program + tl.program_id(0), batch * kv_heads, blocks, section)
    i_batch = i_lane // kv_heads
    i_kv_head = i_lane % kv_heads
    start, stat_start, q_len, k_len = k_tokens * 0, k_tokens * 0, q_tokens, k_tokens
    if SPEC.packed:
        i_sequence, start, k_len, i_block = find_sequence(p_cu_seqlens, sequences, k_tokens, i_block, SPEC.block_n)
        q_len = k_len
        stat_start = (start // SPEC.stat_block + i_sequence) * SPEC.stat_block
        if i_block * SPEC.block_n >= k_len:
            return

    i_k = i_block * SPEC.block_n + tl.arange(0, SPEC.block_n)
    m_stored = i_k < k_len
    m_keys = m_stored
    i_token = start + i_k
    offset = k_len - q_len
    first = i_block * SPEC.block_n - offset
    last = tl.minimum((i_block + 1) * SPEC.block_n, k_len) - 1 - offset
    # Seen from a key the band is mirrored: what a query reaches ahead, a key reaches behind.
    lo, hi, full_lo, full_hi = band(first, last, q_len, ahead, behind, SPEC.causal or SPEC.window, SPEC.window)
    lo = lo // SPEC.block_m * SPEC.block_m  # Whole tiles of the row statistics.
    if SPEC.key_mask:
        m_keys = tl.load(p_key_mask + i_batch.to(tl.int64) * k_tokens + i_token, mask=m_stored, other=0) != 0
        hi = tl.where(tl.max(m_keys.to(tl.int32)) > 0, hi, lo)
    leading, full, edges = count_tiles(lo, hi, full_lo, full_hi, SPEC.block_m)

    p_k = row_pointers(K, k_stride_b, k_stride_t, k_stride_h, i_batch, i_token, i_kv_head, SPEC)
    p_v = row_pointers(V, v_stride_b, v_stride_t, v_stride_h, i_batch, i_token, i_kv_head, SPEC)
    b_k = load_rows(p_k, m_keys, SPEC.head_dim, SPEC.block_d)
    b_v = load_rows(p_v, m_keys, SPEC.value_dim, SPEC.block_dv)
    q_source = (Q_TMA if SPEC.tma else 0, Q, q_stride_b, q_stride_t, q_stride_h)
    d_out_source = (D_OUT_TMA if SPEC.tma else 0, D_OUT, d_out_stride_b, d_out_stride_t, d_out_stride_h)
    stats = (ROW_STATS_TMA if SPEC.tma else 0, ROW_STATS, stat_blocks * SPEC.stat_block, stat_start)
    seed = tl.load(p_seed) if SPEC.dropout else 0
    BIAS_GRADIENT: tl.constexpr = D_BIAS is not None
    context = (
        (b_k, b_v, i_k, m_keys),
        (q_source, d_out_source, stats, i_batch, heads, q_tokens, start, q_len, offset, seed),
        (scale, softcap, dropout, behind, ahead),
        (
            p_bias + i_batch * bias_stride_b if SPEC.bias else 0, bias_stride_h, bias_stride_q,
            D_BIAS + i_batch * d_bias_stride_b if BIAS_GRADIENT else 0, d_bias_stride_h, d_bias_stride_q,
        ),
    )  # fmt: skip

    # One loop over tiles and grouped heads keeps the load pipeline full, and sums the group without atomics.
    b_d_k = tl.full([SPEC.block_n, SPEC.block_d], 0.0, tl.float32)
    b_d_v = tl.full([SPEC.block_n, SPEC.block_dv], 0.0, tl.float32)
    for i_step in range(full * SPEC.group):
        # Last queries first: the programs of a head then read the same tiles at the same time.
        i_first = lo + (leading + full - 1 - i_step // SPEC.group) * SPEC.block_m
        i_head = i_kv_head * SPEC.group + i_step % SPEC.group
        b_d_k, b_d_v = _query_tile(b_d_k, b_d_v, i_first, i_head, context, False, BIAS_GRADIENT, SPEC)
    for i_step in range(edges * SPEC.group):
        i_first = edge_start(i_step // SPEC.group, lo, leading, full, SPEC.block_m)
        i_head = i_kv_head * SPEC.group + i_step % SPEC.group
        b_d_k, b_d_v = _query_tile(b_d_k, b_d_v, i_first, i_head, context, True, BIAS_GRADIENT, SPEC)

    if SPEC.dropout:
        b_d_v *= dropout_gain(dropout)
    if SPEC.key_mask:
        b_d_k = tl.where(m_keys[:, None], b_d_k, 0.0)
        b_d_v = tl.where(m_keys[:, None], b_d_v, 0.0)
    i_dense = (i_batch.to(tl.int64) * k_tokens + i_token) * kv_heads + i_kv_head
    store_rows(D_K + i_dense * SPEC.head_dim, b_d_k * scale, m_stored, SPEC.head_dim)
    store_rows(D_V + i_dense * SPEC.value_dim, b_d_v, m_stored, SPEC.value_dim)
