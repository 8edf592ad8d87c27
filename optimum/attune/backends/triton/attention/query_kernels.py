"""The kernels in which a program owns a block of queries and walks over the keys: forward, and the gradient of q.

q [B, Tq, H, D], k [B, Tk, Hkv, D], v [B, Tk, Hkv, Dv] and d_out [B, Tq, H, Dv] are strided, with a dense last axis.
out [B, Tq, H, Dv], d_q [B, Tq, H, D] and lse [B, H, Tq] are contiguous.
"""

import triton
import triton.language as tl

from ..launching import kernel
from ..packing import find_sequence
from .scores import (
    INF,
    LN_2,
    LOG2_E,
    dropout_gain,
    dropout_keys,
    final_scores,
    hide,
    kept,
    load_bias,
    score_exp,
    to_score_units,
    weights_again,
)
from .tiles import (
    edge_start,
    key_tiles,
    load_rows,
    load_tile,
    place_program,
    row_pointers,
    store_rows,
)

# From this size on, a float32 lse is too coarse to give the weights back. A row whose bias is all -1e9 gets there.
COARSE_LSE = tl.constexpr(512.0)


@triton.jit
def _forward_step(state, b_qk, b_v, b_bias, m_visible, m_kept, scale, softcap, dropout, SPEC: tl.constexpr):
    """Fold one tile of keys into the running softmax: (out [M, Dv], row maximum [M], row sum [M])."""
    b_out, b_max, b_sum = state
    if SPEC.softcap or SPEC.bias:
        b_scores, _ = final_scores(b_qk, scale, softcap, b_bias, m_visible, SPEC)
        b_new_max = tl.maximum(b_max, tl.max(b_scores, 1))
    else:  # Scaling after the maximum leaves one fused multiply-add per score.
        b_qk = hide(b_qk, m_visible)
        b_new_max = tl.maximum(b_max, tl.max(b_qk, 1) * (scale * LOG2_E))
        b_scores = b_qk * (scale * LOG2_E)
    b_shift = tl.where(b_new_max == -INF, 0.0, b_new_max)
    b_weights = score_exp(b_scores - b_shift[:, None], SPEC)
    b_decay = score_exp(b_max - b_shift, SPEC)
    b_sum = b_sum * b_decay + tl.sum(b_weights, 1)
    if SPEC.dropout:
        b_weights = tl.where(m_kept, b_weights, 0.0)
    b_out = tl.dot(b_weights.to(b_v.dtype), b_v, b_out * b_decay[:, None], input_precision=SPEC.precision)
    return b_out, b_new_max, b_sum


@triton.jit
def _visible(i_first, i_position, m_keys, k_len, behind, ahead, SPEC: tl.constexpr):
    """Which keys of an edge tile each query sees. Limits are per row, so each costs one comparison per score."""
    i_n = tl.arange(0, SPEC.block_n)[None, :]
    m_visible = m_keys[None, :]
    if SPEC.causal or SPEC.window:
        m_reached = i_n <= (tl.minimum(i_position + ahead, k_len - 1) - i_first)[:, None]
        m_visible = m_reached & m_visible if SPEC.key_mask or SPEC.decode else m_reached
    if SPEC.window:
        m_visible &= i_n >= (i_position - behind - i_first)[:, None]
    return m_visible


@triton.jit
def _key_tile(state, i_first, m_keys, context, STEP: tl.constexpr, SPEC: tl.constexpr):
    """Score one tile of keys against the block's queries and apply a step. `m_keys` is None in a full tile."""
    rows, keys, scalars, statistics = context
    b_q, i_position, m_queries, p_bias_rows, b_row_keys = rows
    k_source, v_source, i_batch, i_kv_head, start, k_len = keys
    scale, softcap, dropout, behind, ahead = scalars
    i_k = i_first + tl.arange(0, SPEC.block_n)[None, :]
    i_token = start + i_first

    b_k = load_tile(k_source, i_batch, i_kv_head, i_token, m_keys, SPEC.block_n, SPEC.head_dim, SPEC.block_d, SPEC)
    b_qk = tl.dot(b_q, tl.trans(b_k), input_precision=SPEC.precision)
    b_v = load_tile(v_source, i_batch, i_kv_head, i_token, m_keys, SPEC.block_n, SPEC.value_dim, SPEC.block_dv, SPEC)
    m_visible = None if m_keys is None else _visible(i_first, i_position, m_keys, k_len, behind, ahead, SPEC)
    b_bias = load_bias(p_bias_rows, start + i_k, m_queries[:, None], i_k < k_len, SPEC) if SPEC.bias else None
    m_kept = kept(b_row_keys[:, None], start + i_k, dropout) if SPEC.dropout else None
    if STEP == "sum":
        b_scores, _ = final_scores(b_qk, scale, softcap, b_bias, m_visible, SPEC)
        state += tl.sum(weights_again(b_scores, statistics[:, None], 0.0, SPEC), 1)
    elif STEP == "d_q":
        b_d_out, b_lse, b_lost, b_delta = statistics
        b_d_weights = tl.dot(b_d_out, tl.trans(b_v), input_precision=SPEC.precision)
        b_scores, b_slope = final_scores(b_qk, scale, softcap, b_bias, m_visible, SPEC)
        if SPEC.dropout:
            b_d_weights = tl.where(m_kept, b_d_weights * dropout_gain(dropout), 0.0)
        b_d_qk = weights_again(b_scores, b_lse[:, None], b_lost, SPEC) * (b_d_weights - b_delta[:, None]) * b_slope
        state = tl.dot(b_d_qk.to(b_k.dtype), b_k, state, input_precision=SPEC.precision)
    else:
        state = _forward_step(state, b_qk, b_v, b_bias, m_visible, m_kept, scale, softcap, dropout, SPEC)
    return state


@triton.jit
def _walk_keys(state, tiles, p_key_mask, context, STEP: tl.constexpr, SPEC: tl.constexpr):
    lo, hi, leading, full, edges = tiles
    for i_tile in range(leading, leading + full):
        state = _key_tile(state, lo + i_tile * SPEC.block_n, None, context, STEP, SPEC)
    for i_edge in range(edges):
        i_first = edge_start(i_edge, lo, leading, full, SPEC.block_n)
        i_k = i_first + tl.arange(0, SPEC.block_n)
        if SPEC.key_mask:
            m_keys = tl.load(p_key_mask + i_k, mask=i_k < hi, other=0) != 0
            if tl.max(m_keys.to(tl.int32)) > 0:
                state = _key_tile(state, i_first, m_keys, context, STEP, SPEC)
        else:
            state = _key_tile(state, i_first, i_k < hi, context, STEP, SPEC)
    return state


@triton.jit
def _lost_from_lse(b_lse, b_sinks, tiles, p_key_mask, rows, keys, scalars, SPEC: tl.constexpr):
    """The base 2 logarithm of the sum of the weights that `b_lse` gives back. Only coarse rows cost a walk."""
    m_coarse = (tl.abs(b_lse) >= COARSE_LSE) & (b_lse != INF)
    b_sum = tl.full([SPEC.block_m], 0.0, tl.float32)
    if tl.max(m_coarse.to(tl.int32)) > 0:
        b_sum = _walk_keys(b_sum, tiles, p_key_mask, (rows, keys, scalars, b_lse), "sum", SPEC)
    if SPEC.sinks:
        b_sum += weights_again(b_sinks, b_lse, 0.0, SPEC)
    return tl.log2(tl.where(m_coarse & (b_sum > 0.0), b_sum, 1.0))


@kernel
def query_block_kernel(
    Q, q_stride_b: tl.int64, q_stride_t: tl.int64, q_stride_h: tl.int64,
    K, k_stride_b: tl.int64, k_stride_t: tl.int64, k_stride_h: tl.int64,
    V, v_stride_b: tl.int64, v_stride_t: tl.int64, v_stride_h: tl.int64,
    p_bias, bias_stride_b: tl.int64, bias_stride_h: tl.int64, bias_stride_q: tl.int64,
    p_key_mask, p_cu_seqlens, p_seed,
    batch: tl.int32, heads: tl.int32, q_tokens: tl.int32, k_tokens: tl.int32, sequences: tl.int32,
    behind: tl.int32, ahead: tl.int32, scale, softcap, dropout,
    D_OUT, d_out_stride_b: tl.int64, d_out_stride_t: tl.int64, d_out_stride_h: tl.int64,
    K_TMA, V_TMA, p_sinks, OUT, LSE, PARTIALS, D_Q, ROW_STATS,
    blocks: tl.int32, section: tl.int32, splits: tl.int32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Forward when D_OUT is None: writes OUT and LSE, or with split keys PARTIALS, as the merge reads them.

    Otherwise backward: writes D_Q, and for the key kernel ROW_STATS [B * H, blocks * block_m, row_stats]: lse in score
    units, out . d_out, and with a bias what lse has lost, twice. Its padding rows hold +inf and zeros, which give zero
    weights and gradients with no mask.
    """
    scale, softcap, dropout = tl.cast(scale, tl.float32), tl.cast(softcap, tl.float32), tl.cast(dropout, tl.float32)
    HEADS_PER_LANE: tl.constexpr = SPEC.group if SPEC.decode else 1
    head_lanes = heads // HEADS_PER_LANE
    i_lane, i_slot = place_program(tl.program_id(0), batch * head_lanes, blocks, section)
    i_slot = blocks - 1 - i_slot  # The last queries see the most keys.
    i_batch = i_lane // head_lanes
    i_head = i_lane % head_lanes * HEADS_PER_LANE
    i_kv_head = i_head // SPEC.group
    start, q_len, k_len, i_block = q_tokens * 0, q_tokens, k_tokens, i_slot
    if SPEC.packed:
        _, start, q_len, i_block = find_sequence(p_cu_seqlens, sequences, q_tokens, i_slot, SPEC.block_m)
        k_len = q_len
        if i_block * SPEC.block_m >= q_len:
            return

    i_m = i_block * SPEC.block_m + tl.arange(0, SPEC.block_m)
    i_q = i_m // HEADS_PER_LANE
    if SPEC.decode:
        i_head += i_m % HEADS_PER_LANE
    m_queries = i_q < q_len
    i_token = start + i_q
    i_stat = (i_batch.to(tl.int64) * heads + i_head) * q_tokens + i_token  # into [B, H, Tq]
    i_dense = (i_batch.to(tl.int64) * q_tokens + i_token) * heads + i_head  # into [B, Tq, H]
    p_q = row_pointers(Q, q_stride_b, q_stride_t, q_stride_h, i_batch, i_token, i_head, SPEC)
    b_q = load_rows(p_q, m_queries, SPEC.head_dim, SPEC.block_d)

    p_bias_rows, b_row_keys = 0, 0
    if SPEC.bias:
        p_bias_rows = p_bias + i_batch * bias_stride_b + i_head * bias_stride_h
        if SPEC.bias_per_query or SPEC.decode:
            p_bias_rows = (p_bias_rows + i_token * bias_stride_q)[:, None]
    if SPEC.dropout:
        b_row_keys = dropout_keys(tl.load(p_seed), i_stat)
    if SPEC.key_mask:
        p_key_mask += i_batch.to(tl.int64) * k_tokens + start
    offset = k_len - q_len  # Puts the last query at the last key's position.
    first = i_block * SPEC.block_m // HEADS_PER_LANE + offset
    last = tl.minimum(((i_block + 1) * SPEC.block_m - 1) // HEADS_PER_LANE, q_len - 1) + offset
    i_split = tl.program_id(1)
    tiles = key_tiles(first, last, k_len, behind, ahead, p_key_mask, i_split, splits, SPEC)

    rows = (b_q, i_q + offset, m_queries, p_bias_rows, b_row_keys)
    k_source = (K_TMA if SPEC.tma else 0, K, k_stride_b, k_stride_t, k_stride_h)
    v_source = (V_TMA if SPEC.tma else 0, V, v_stride_b, v_stride_t, v_stride_h)
    keys = (k_source, v_source, i_batch, i_kv_head, start, k_len)
    scalars = (scale, softcap, dropout, behind, ahead)

    if D_OUT is None:
        b_max = tl.full([SPEC.block_m], -INF, tl.float32)
        if SPEC.sinks:  # A sink is one more key, of value zero. Only the first split counts it.
            b_sinks = tl.load(p_sinks + i_head + i_m * 0).to(tl.float32)
            b_max = tl.where(i_split == 0, to_score_units(b_sinks, SPEC), b_max)
        b_out = tl.full([SPEC.block_m, SPEC.block_dv], 0.0, tl.float32)
        state = (b_out, b_max, tl.full([SPEC.block_m], 1.0, tl.float32))
        b_out, b_max, b_sum = _walk_keys(state, tiles, p_key_mask, (rows, keys, scalars, 0), "forward", SPEC)

        m_blind = b_max == -INF
        b_sum = tl.where(m_blind, 1.0, b_sum)
        b_out *= ((dropout_gain(dropout) if SPEC.dropout else 1.0) / b_sum)[:, None]
        b_log_sum = tl.log2(b_sum)
        b_lse = b_max + (b_log_sum * LN_2 if SPEC.bias else b_log_sum)
        if SPEC.decode:
            if splits > 1:
                p_partial = PARTIALS + (i_stat * splits + i_split) * (SPEC.value_dim + 1 + SPEC.bias)
                store_rows(p_partial, b_out, m_queries, SPEC.value_dim)
                tl.store(p_partial + SPEC.value_dim, b_max if SPEC.bias else b_lse, mask=m_queries)
                if SPEC.bias:
                    tl.store(p_partial + SPEC.value_dim + 1, b_sum, mask=m_queries)
            m_queries = i_q < tl.where(splits == 1, q_len, 0)
        store_rows(OUT + i_dense * SPEC.value_dim, b_out, m_queries, SPEC.value_dim)
        tl.store(LSE + i_stat, tl.where(m_blind, INF, b_lse if SPEC.bias else b_lse * LN_2), mask=m_queries)
    else:
        p_d_out = row_pointers(D_OUT, d_out_stride_b, d_out_stride_t, d_out_stride_h, i_batch, i_token, i_head, SPEC)
        b_d_out = load_rows(p_d_out, m_queries, SPEC.value_dim, SPEC.block_dv)
        b_out = load_rows(OUT + i_dense * SPEC.value_dim, m_queries, SPEC.value_dim, SPEC.block_dv)
        b_delta = tl.sum(b_out.to(tl.float32) * b_d_out.to(tl.float32), 1)
        b_lse = to_score_units(tl.load(LSE + i_stat, mask=m_queries, other=INF), SPEC)
        i_row = (i_lane.to(tl.int64) * blocks + i_slot) * SPEC.block_m + tl.arange(0, SPEC.block_m)
        p_stats = ROW_STATS + SPEC.row_stats * i_row
        tl.store(p_stats, b_lse)
        tl.store(p_stats + 1, b_delta)
        b_lost = 0.0
        if SPEC.bias:
            b_sinks = tl.load(p_sinks + i_head + i_m * 0).to(tl.float32) if SPEC.sinks else None
            b_lost = _lost_from_lse(b_lse, b_sinks, tiles, p_key_mask, rows, keys, scalars, SPEC)
            tl.store(p_stats + 2, b_lost)
            tl.store(p_stats + 3, b_lost)
            b_lost = b_lost[:, None]

        b_d_q = tl.full([SPEC.block_m, SPEC.block_d], 0.0, tl.float32)
        context = (rows, keys, scalars, (b_d_out, b_lse, b_lost, b_delta))
        b_d_q = _walk_keys(b_d_q, tiles, p_key_mask, context, "d_q", SPEC)
        store_rows(D_Q + i_dense * SPEC.head_dim, b_d_q * scale, m_queries, SPEC.head_dim)


@kernel
def merge_splits_kernel(
    PARTIALS, OUT, LSE, heads: tl.int32, q_tokens: tl.int32, splits: tl.int32,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, MAX_SPLITS: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    """PARTIALS [B * H * Tq, splits, Dv + 1] (a split's output, then its lse in base 2) -> OUT and LSE.

    With BIAS the last axis is Dv + 2: the output, the highest score and the sum, which one number could not hold.
    """
    i_stat = tl.program_id(0).to(tl.int64)
    i_split = tl.arange(0, MAX_SPLITS)
    p_partial = PARTIALS + (i_stat * splits + i_split) * (DIM + 1 + BIAS)
    b_parts = load_rows(p_partial, i_split < splits, DIM, BLOCK_DIM)
    b_levels = tl.load(p_partial + DIM, mask=i_split < splits, other=-INF)
    top = tl.max(b_levels)
    blind = top == -INF
    b_levels -= tl.where(blind, 0.0, top)
    if BIAS:
        b_shares = tl.exp2(b_levels * LOG2_E) * tl.load(p_partial + DIM + 1, mask=i_split < splits, other=0.0)
    else:
        b_shares = tl.exp2(b_levels)
    total = tl.where(blind, 1.0, tl.sum(b_shares))
    b_out = tl.sum(b_parts * b_shares[:, None], 0) / total

    i_lane = i_stat // q_tokens
    i_dense = (i_lane // heads * q_tokens + i_stat % q_tokens) * heads + i_lane % heads
    i_d = tl.arange(0, BLOCK_DIM)
    tl.store(OUT + i_dense * DIM + i_d, b_out.to(OUT.dtype.element_ty), mask=i_d < DIM)
    lse = top + tl.log2(total) * LN_2 if BIAS else (top + tl.log2(total)) * LN_2
    tl.store(LSE + i_stat, tl.where(blind, INF, lse))
