"""wkv4's forward pass, parallel along time: sum each segment, join the sums, then walk each segment from its start.

K, V, OUT: [tokens, C]. SEGMENTS: float32 [slots, 4, C]. CHECKPOINTS: float32 [tiles, 3, C], the state before each tile.
"""

import triton.language as tl

from ..launching import kernel
from .slots import exp, find_slot, first_slot, sequence_span, when
from .wkv4_steps import (
    advance,
    average,
    carried,
    initial_state,
    lead_of,
    load_parts,
    load_tile,
    place,
    real_tokens,
    store_parts,
)


@kernel
def wkv4_sums_kernel(
    K, V, W, SEGMENTS, p_key_mask, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, segment: tl.int32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Each segment's own state and its log decay. No segment starts from a sequence's last, so that is skipped."""
    i_slot, i_c, m_c = place(SPEC)
    _, start, length, i_segment = find_slot(p_cu_seqlens, sequences, tokens, i_slot, segment)
    if (i_segment + 1) * segment < length:
        b_w = tl.load(W + i_c, mask=m_c, other=0.0).to(tl.float32)
        state = initial_state(None, None, None, i_c, m_c)
        count = 0
        for i_first in range(0, segment, SPEC.tile):
            i_token = start + i_segment * segment + i_first
            reals = real_tokens(p_key_mask, i_token, segment - i_first, SPEC)
            keys = load_tile(K + i_token * SPEC.channels + i_c, reals, m_c, float("-inf"), SPEC)
            values = load_tile(V + i_token * SPEC.channels + i_c, reals, m_c, 0.0, SPEC)
            lead = lead_of(state)
            for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
                b_k, b_v = keys[i_t].to(tl.float32), values[i_t].to(tl.float32)
                lead, state, _past, _present = advance(state, lead, b_k, b_v, b_w, reals[i_t])
                count += reals[i_t].to(tl.int32)
        record = (state[0], state[1], state[2], count * tl.where(count > 0, b_w, 0.0))
        store_parts(SEGMENTS + i_slot.to(tl.int64) * 4 * SPEC.channels + i_c, record, m_c, SPEC)


@kernel
def wkv4_starts_kernel(
    SEGMENTS, NUMERATOR, DENOMINATOR, TOP, p_cu_seqlens, tokens: tl.int32, segment: tl.int32, SPEC: tl.constexpr
):
    """Replaces each segment's own state with its sequence's state after it."""
    i_sequence, i_c, m_c = place(SPEC)
    start, length = sequence_span(p_cu_seqlens, tokens, i_sequence)
    p_records = SEGMENTS + first_slot(p_cu_seqlens, tokens, i_sequence, start, segment) * 4 * SPEC.channels + i_c
    state = initial_state(NUMERATOR, DENOMINATOR, TOP, i_sequence.to(tl.int64) * SPEC.channels + i_c, m_c)
    sums, b_top = (state[0].to(tl.float64), state[1].to(tl.float64)), state[2]
    summed = tl.cdiv(length, segment) - 1
    for i_first in range(0, summed, SPEC.tile):
        records = ()
        for i_s in tl.static_range(tl.constexpr(SPEC.tile)):
            records += (load_parts(p_records + i_s * 4 * SPEC.channels, when(i_first + i_s < summed, m_c), 4, SPEC),)
        for i_s in tl.static_range(tl.constexpr(SPEC.tile)):
            b_numerator, b_denominator, b_own_top, b_log_decay = records[i_s]
            b_past_top, b_top = b_top, tl.maximum(b_top + b_log_decay, b_own_top)
            b_present = exp(b_own_top - b_top)
            sums = carried(sums, b_past_top - b_top + b_log_decay, (b_present * b_numerator, b_present * b_denominator))
            after = (sums[0].to(tl.float32), sums[1].to(tl.float32), b_top)
            store_parts(p_records + i_s * 4 * SPEC.channels, after, when(i_first + i_s < summed, m_c), SPEC)
        p_records += SPEC.tile * 4 * SPEC.channels


@kernel
def wkv4_output_kernel(
    K, V, W, U, OUT, SEGMENTS, CHECKPOINTS, NUMERATOR, DENOMINATOR, TOP, FINAL_NUMERATOR, FINAL_DENOMINATOR, FINAL_TOP,
    p_key_mask, p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, segment: tl.int32, SPEC: tl.constexpr,
):  # fmt: skip
    i_slot, i_c, m_c = place(SPEC)
    i_sequence, start, length, i_segment = find_slot(p_cu_seqlens, sequences, tokens, i_slot, segment)
    walked = tl.maximum(length, 1)  # An empty sequence walks one tile, to hand its state through.
    if i_segment * segment < walked:
        b_w = tl.load(W + i_c, mask=m_c, other=0.0).to(tl.float32)
        b_u = tl.load(U + i_c, mask=m_c, other=0.0).to(tl.float32)
        i_state = i_sequence * SPEC.channels + i_c
        if i_segment == 0:
            state = initial_state(NUMERATOR, DENOMINATOR, TOP, i_state, m_c)
        else:
            state = load_parts(SEGMENTS + (i_slot.to(tl.int64) - 1) * 4 * SPEC.channels + i_c, m_c, 3, SPEC)
        i_first_tile = first_slot(p_cu_seqlens, tokens, i_sequence, start, SPEC.tile)
        for i_first in range(i_segment * segment, tl.minimum((i_segment + 1) * segment, walked), SPEC.tile):
            i_at = (start + i_first) * SPEC.channels + i_c
            reals = real_tokens(p_key_mask, start + i_first, length - i_first, SPEC)
            keys = load_tile(K + i_at, reals, m_c, float("-inf"), SPEC)
            values = load_tile(V + i_at, reals, m_c, 0.0, SPEC)
            if CHECKPOINTS is not None:
                i_tile = i_first_tile + i_first // SPEC.tile
                store_parts(CHECKPOINTS + i_tile * 3 * SPEC.channels + i_c, state, m_c, SPEC)
            lead = lead_of(state)
            for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
                b_k, b_v = keys[i_t].to(tl.float32), values[i_t].to(tl.float32)
                b_out = average(state, b_k, b_v, b_u, reals[i_t])[0]
                tl.store(OUT + i_at + i_t * SPEC.channels, b_out, mask=when(i_t < length - i_first, m_c))
                lead, state, _past, _present = advance(state, lead, b_k, b_v, b_w, reals[i_t])
        if FINAL_TOP is not None:
            m_last = when((i_segment + 1) * segment >= length, m_c)
            tl.store(FINAL_NUMERATOR + i_state, state[0], mask=m_last)
            tl.store(FINAL_DENOMINATOR + i_state, state[1], mask=m_last)
            tl.store(FINAL_TOP + i_state, state[2], mask=m_last)
