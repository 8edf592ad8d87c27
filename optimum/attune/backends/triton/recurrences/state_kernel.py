"""The state before each chunk of gated linear attention or, in reverse, the gradient of the state after each."""

import triton
import triton.language as tl

from ..launching import kernel
from .chunks import (
    CHUNK,
    decay,
    load_chunk,
    load_state,
    product,
    state_tile,
    summable,
)
from .patterns import SINCE_START, UNTIL_END, pattern
from .slots import exp, find_slot, first_slot, when


@triton.jit
def _edge_tile(p_states, i_state, i_m_block, i_d_block, swapped, SPEC: tl.constexpr):
    """The pointers of a tile in the caller's states, which are [M, D] or, if `swapped`, [D, M]."""
    i_m = i_m_block * SPEC.block_m + tl.arange(0, SPEC.block_m)[:, None]
    i_d = i_d_block * SPEC.block_d + tl.arange(0, SPEC.block_d)[None, :]
    i_within = tl.where(swapped != 0, i_d * SPEC.gated + i_m, i_m * SPEC.plain + i_d)
    return p_states + i_state * (SPEC.gated * SPEC.plain) + i_within, (i_m < SPEC.gated) & (i_d < SPEC.plain)


@kernel
def state_kernel(
    GATED, PLAIN, GATES, PATTERNS, STATES, SUMS, DECAYS, p_first, p_last, p_cu_seqlens, sequences: tl.int32,
    tokens: tl.int32, segment: tl.int32, summing: tl.int32, has_first: tl.int32, has_last: tl.int32, swapped: tl.int32,
    scale: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program walks one segment of chunks with one tile of a head's state.

    GATED and PLAIN are b and y, or in reverse a and x. STATES: [chunks, heads, M, D]. The walk goes from the states
    at `p_first` to those at `p_last`. Where sequences have several segments, a `summing` launch comes first: it leaves
    each segment's own state in SUMS, float32 [segments, heads, M, D], and its log decay in DECAYS [segments, heads, M].
    """
    d_blocks, m_blocks = tl.cdiv(SPEC.plain, SPEC.block_d), tl.cdiv(SPEC.gated, SPEC.block_m)
    i_d_block, i_m_block = tl.program_id(0) % d_blocks, tl.program_id(0) // d_blocks % m_blocks
    i_lane = tl.program_id(0) // (d_blocks * m_blocks)
    i_slot, i_head = i_lane // SPEC.heads, i_lane % SPEC.heads
    i_sequence, start, length, i_segment = find_slot(p_cu_seqlens, sequences, tokens, i_slot, segment)
    segments = tl.cdiv(tl.maximum(length, 1), segment)
    if SPEC.reverse:
        passed, step = segments - 1 - i_segment, -1
    else:
        passed, step = i_segment, 1
    if (i_segment < segments) & (passed < segments - summing):
        i_m = i_m_block * SPEC.block_m + tl.arange(0, SPEC.block_m)
        i_edge = i_sequence * SPEC.heads + i_head
        p_tile, m_tile = _edge_tile(p_first, i_edge, i_m_block, i_d_block, swapped, SPEC)
        b_state = tl.load(p_tile, mask=when(has_first > summing, m_tile), other=0.0)
        for i_passed in range(passed * (1 - summing)):
            i_sum = (i_slot + step * (i_passed - passed)).to(tl.int64) * SPEC.heads + i_head
            b_log = tl.load(DECAYS + i_sum * SPEC.gated + i_m, mask=i_m < SPEC.gated, other=0.0)
            b_state = b_state * exp(b_log)[:, None] + load_state(SUMS, i_sum, i_m_block, i_d_block, SPEC)

        i_first_chunk = first_slot(p_cu_seqlens, tokens, i_sequence, start, CHUNK)
        chunks = tl.cdiv(tl.minimum(segment, length - i_segment * segment), CHUNK)
        b_segment_log = tl.full([SPEC.block_m], 0.0, tl.float32)
        b_ranges = pattern(PATTERNS, SINCE_START if SPEC.reverse else UNTIL_END)
        for i_walked in range(chunks):
            i_chunk = i_segment * (segment // CHUNK) + (chunks - 1 - i_walked if SPEC.reverse else i_walked)
            i_token, left = start + i_chunk * CHUNK, length - i_chunk * CHUNK
            i_state = (i_first_chunk + i_chunk) * SPEC.heads + i_head
            p_chunk, m_chunk = state_tile(STATES, i_state, i_m_block, i_d_block, SPEC)
            tl.store(p_chunk, b_state.to(STATES.dtype.element_ty), mask=when(summing == 0, m_chunk))

            b_g = load_chunk(GATES, i_token, left, i_head, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)
            b_log = tl.sum(b_g.to(tl.float32), 0)
            b_segment_log += b_log
            b_state *= exp(b_log)[:, None]
            b_decay = decay(b_ranges, summable(b_g, SPEC))
            if SPEC.reverse:
                b_decay *= scale
            for i_member in range(SPEC.group):
                i_own = i_head * SPEC.group + i_member
                b_gated = load_chunk(GATED, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated, SPEC.block_m)
                b_plain = load_chunk(PLAIN, i_token, left, i_own, i_d_block, SPEC.all_heads, SPEC.plain, SPEC.block_d)
                b_state = product(tl.trans(b_gated.to(tl.float32) * b_decay), b_plain, b_state, SPEC)

        if summing != 0:
            p_sum, m_sum = state_tile(SUMS, i_lane.to(tl.int64), i_m_block, i_d_block, SPEC)
            tl.store(p_sum, b_state, mask=m_sum)
            m_log = when(i_d_block == 0, i_m < SPEC.gated)
            tl.store(DECAYS + i_lane.to(tl.int64) * SPEC.gated + i_m, b_segment_log, mask=m_log)
        elif (has_last != 0) & (passed == segments - 1):
            p_tile, m_tile = _edge_tile(p_last, i_edge, i_m_block, i_d_block, swapped, SPEC)
            tl.store(p_tile, b_state, mask=m_tile)
