"""wkv4's backward pass, in the forward's segments: sum each, join the sums backwards, then walk each segment back.

The gradients of a state's two sums are scaled by exp(top), which makes their recurrence linear and bounded. The final
top is a result too: what reaches it goes to the one key that set it, and to the decay once for each later token.

SEGMENTS is float32 [slots, 6, C]. A record holds, before and after the joining:
  0, 1  the segment's own gradient of the sums at its start; the whole gradient of the sums after it
  2     1 if no key of the segment set the top; the gradient of the top after it
  3     the logarithm of the factor that takes a gradient from after the segment to its start
  4     the top by which the state after the segment is scaled
  5     the gradient of the final top, in a sequence's last segment
"""

import triton.language as tl

from ..launching import kernel
from .slots import exp, find_slot, first_slot, sequence_span, when
from .wkv4_steps import advance, average, carried, lead_of, load_parts, load_tile, place, real_tokens, store_parts


@kernel
def wkv4_gradient_sums_kernel(
    K, V, W, U, D_OUT, CHECKPOINTS, SEGMENTS, D_NUMERATOR, D_DENOMINATOR, D_TOP, p_key_mask, p_cu_seqlens,
    sequences: tl.int32, tokens: tl.int32, segment: tl.int32, SPEC: tl.constexpr,
):  # fmt: skip
    i_slot, i_c, m_c = place(SPEC)
    i_sequence, start, length, i_segment = find_slot(p_cu_seqlens, sequences, tokens, i_slot, segment)
    if i_segment * segment < tl.maximum(length, 1):
        b_w = tl.load(W + i_c, mask=m_c, other=0.0).to(tl.float32)
        b_u = tl.load(U + i_c, mask=m_c, other=0.0).to(tl.float32)
        i_tile = first_slot(p_cu_seqlens, tokens, i_sequence, start, SPEC.tile) + i_segment * (segment // SPEC.tile)
        state = load_parts(CHECKPOINTS + i_tile * 3 * SPEC.channels + i_c, m_c, 3, SPEC)
        b_d_numerator, b_d_denominator = tl.zeros_like(b_w), tl.zeros_like(b_w)
        b_factor, b_most_present = b_d_numerator + 1.0, tl.zeros_like(b_w)
        b_first_top, count = state[2], 0
        for i_first in range(i_segment * segment, tl.minimum((i_segment + 1) * segment, length), SPEC.tile):
            i_at = (start + i_first) * SPEC.channels + i_c
            reals = real_tokens(p_key_mask, start + i_first, length - i_first, SPEC)
            keys = load_tile(K + i_at, reals, m_c, float("-inf"), SPEC)
            values = load_tile(V + i_at, reals, m_c, 0.0, SPEC)
            d_outs = load_tile(D_OUT + i_at, reals, m_c, 0.0, SPEC)
            lead = lead_of(state)
            for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
                b_k, b_v = keys[i_t].to(tl.float32), values[i_t].to(tl.float32)
                b_out, b_by_numerator, _ = average(state, b_k, b_v, b_u, reals[i_t])
                b_share = b_factor * b_by_numerator * d_outs[i_t].to(tl.float32)
                b_d_numerator += b_share
                b_d_denominator -= b_share * b_out
                lead, state, b_past, b_present = advance(state, lead, b_k, b_v, b_w, reals[i_t])
                b_factor *= b_past
                count += reals[i_t].to(tl.int32)
                if D_TOP is not None:
                    b_most_present = tl.maximum(b_most_present, b_present)

        # The next segment's top came from the joined sums, so it is rounded otherwise.
        b_next_top = state[2]
        if (i_segment + 1) * segment < length:
            p_next_top = CHECKPOINTS + ((i_tile + segment // SPEC.tile) * 3 + 2) * SPEC.channels + i_c
            b_next_top = tl.load(p_next_top, mask=m_c, other=1.0)
        b_d_top = tl.zeros_like(b_w)
        if D_TOP is not None:
            i_state = i_sequence * SPEC.channels + i_c
            b_d_top = tl.load(D_TOP + i_state, mask=m_c, other=0.0)
            b_d_top -= state[0] * tl.load(D_NUMERATOR + i_state, mask=m_c, other=0.0)
            b_d_top -= state[1] * tl.load(D_DENOMINATOR + i_state, mask=m_c, other=0.0)
        # Not from `b_factor`, whose roundings all lean one way and would add up over a long sequence.
        b_log = b_first_top - b_next_top + count * tl.where(count > 0, b_w, 0.0)
        record = (b_d_numerator, b_d_denominator, (b_most_present < 1.0).to(tl.float32), b_log, b_next_top, b_d_top)
        store_parts(SEGMENTS + i_slot.to(tl.int64) * 6 * SPEC.channels + i_c, record, m_c, SPEC)


@kernel
def wkv4_gradient_ends_kernel(
    SEGMENTS, D_NUMERATOR, D_DENOMINATOR, p_cu_seqlens, tokens: tl.int32, segment: tl.int32, SPEC: tl.constexpr
):
    i_sequence, i_c, m_c = place(SPEC)
    start, length = sequence_span(p_cu_seqlens, tokens, i_sequence)
    segments = tl.cdiv(tl.maximum(length, 1), segment)
    i_last = first_slot(p_cu_seqlens, tokens, i_sequence, start, segment) + segments - 1
    p_records = SEGMENTS + i_last * 6 * SPEC.channels + i_c
    b_d_top = tl.load(p_records + 5 * SPEC.channels, mask=m_c, other=0.0)
    b_d_numerator, b_d_denominator = tl.zeros_like(b_d_top), tl.zeros_like(b_d_top)
    if D_NUMERATOR is not None:
        i_state = i_sequence.to(tl.int64) * SPEC.channels + i_c
        b_d_numerator = tl.load(D_NUMERATOR + i_state, mask=m_c, other=0.0)
        b_d_denominator = tl.load(D_DENOMINATOR + i_state, mask=m_c, other=0.0)
    d_sums = (b_d_numerator.to(tl.float64), b_d_denominator.to(tl.float64))
    for i_first in range(0, segments, SPEC.tile):
        records = ()
        for i_s in tl.static_range(tl.constexpr(SPEC.tile)):
            records += (load_parts(p_records - i_s * 6 * SPEC.channels, when(i_first + i_s < segments, m_c), 4, SPEC),)
        for i_s in tl.static_range(tl.constexpr(SPEC.tile)):
            after = (d_sums[0].to(tl.float32), d_sums[1].to(tl.float32), b_d_top)
            store_parts(p_records - i_s * 6 * SPEC.channels, after, when(i_first + i_s < segments, m_c), SPEC)
            d_sums = carried(d_sums, records[i_s][3], records[i_s])
            b_d_top *= records[i_s][2]
        p_records -= SPEC.tile * 6 * SPEC.channels


@kernel
def wkv4_gradient_kernel(
    K, V, W, U, D_OUT, CHECKPOINTS, SEGMENTS, D_K, D_V, D_W_AND_U, D_NUMERATOR, D_DENOMINATOR, D_TOP, p_key_mask,
    p_cu_seqlens, sequences: tl.int32, tokens: tl.int32, segment: tl.int32, SPEC: tl.constexpr,
):  # fmt: skip
    """D_W_AND_U: float32 [slots, 2, C], each segment's share. The state's gradients are those of the initial one."""
    i_slot, i_c, m_c = place(SPEC)
    i_sequence, start, length, i_segment = find_slot(p_cu_seqlens, sequences, tokens, i_slot, segment)
    b_w = tl.load(W + i_c, mask=m_c, other=0.0).to(tl.float32)
    b_u = tl.load(U + i_c, mask=m_c, other=0.0).to(tl.float32)
    b_d_w, b_d_u = tl.zeros_like(b_w), tl.zeros_like(b_w)
    walked = tl.minimum(segment, tl.maximum(length, 1) - i_segment * segment)
    if walked > 0:
        p_record = SEGMENTS + i_slot.to(tl.int64) * 6 * SPEC.channels + i_c
        b_d_numerator, b_d_denominator, b_d_top, _, b_next_top = load_parts(p_record, m_c, 5, SPEC)
        i_first_tile = first_slot(p_cu_seqlens, tokens, i_sequence, start, SPEC.tile)
        tiles = tl.cdiv(walked, SPEC.tile)
        for i_back in range(tiles):
            i_first = i_segment * segment + (tiles - 1 - i_back) * SPEC.tile
            i_at = (start + i_first) * SPEC.channels + i_c
            reals = real_tokens(p_key_mask, start + i_first, length - i_first, SPEC)
            p_checkpoint = CHECKPOINTS + (i_first_tile + i_first // SPEC.tile) * 3 * SPEC.channels + i_c
            state = load_parts(p_checkpoint, m_c, 3, SPEC)
            keys = load_tile(K + i_at, reals, m_c, float("-inf"), SPEC)
            values = load_tile(V + i_at, reals, m_c, 0.0, SPEC)
            d_outs = load_tile(D_OUT + i_at, reals, m_c, 0.0, SPEC)

            # Forwards, with the sums' derivatives by the decay since the tile's start.
            b_first_top = state[2]
            b_numerator_by_w, b_denominator_by_w = tl.zeros_like(b_w), tl.zeros_like(b_w)
            steps = ()
            lead = lead_of(state)
            for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
                b_k, b_v, b_d_out = keys[i_t].to(tl.float32), values[i_t].to(tl.float32), d_outs[i_t].to(tl.float32)
                b_out, b_by_numerator, b_by_value = average(state, b_k, b_v, b_u, reals[i_t])
                b_share = b_by_numerator * b_d_out
                b_d_w += b_share * (b_numerator_by_w - b_out * b_denominator_by_w)
                b_numerator_by_w += reals[i_t].to(tl.float32) * state[0]
                b_denominator_by_w += reals[i_t].to(tl.float32) * state[1]
                lead, state, b_past, b_present = advance(state, lead, b_k, b_v, b_w, reals[i_t])
                b_numerator_by_w *= b_past
                b_denominator_by_w *= b_past
                steps += ((b_out, b_share, b_by_value * b_d_out, b_past, b_present),)
            b_rescale = exp(state[2] - b_next_top)
            b_d_numerator *= b_rescale
            b_d_denominator *= b_rescale
            b_d_w += b_d_numerator * b_numerator_by_w + b_d_denominator * b_denominator_by_w
            b_next_top = b_first_top

            for i_t in tl.static_range(tl.constexpr(SPEC.tile - 1), -1, -1):
                b_out, b_share, b_own_d_v, b_past, b_present = steps[i_t]
                b_v = values[i_t].to(tl.float32)
                b_own_d_k = b_own_d_v * (b_v - b_out)
                b_d_u += b_own_d_k
                b_d_k = b_own_d_k + b_present * (b_d_numerator * b_v + b_d_denominator)
                if SPEC.final_gradient:
                    b_d_k += tl.where(b_present < 1.0, 0.0, b_d_top)
                    b_d_top = tl.where(b_present < 1.0, b_d_top, 0.0)
                    b_d_w += reals[i_t].to(tl.float32) * b_d_top
                m_token = when(i_t < length - i_first, m_c)
                tl.store(D_K + i_at + i_t * SPEC.channels, b_d_k, mask=m_token)
                tl.store(D_V + i_at + i_t * SPEC.channels, b_own_d_v + b_present * b_d_numerator, mask=m_token)
                b_d_numerator = b_past * b_d_numerator + b_share
                b_d_denominator = b_past * b_d_denominator - b_share * b_out

        if D_TOP is not None:
            m_first = when(i_segment == 0, m_c)
            initial = load_parts(CHECKPOINTS + i_first_tile * 3 * SPEC.channels + i_c, m_first, 2, SPEC)
            i_state = i_sequence * SPEC.channels + i_c
            tl.store(D_NUMERATOR + i_state, b_d_numerator, mask=m_first)
            tl.store(D_DENOMINATOR + i_state, b_d_denominator, mask=m_first)
            tl.store(D_TOP + i_state, b_d_top + b_d_numerator * initial[0] + b_d_denominator * initial[1], mask=m_first)
    store_parts(D_W_AND_U + i_slot.to(tl.int64) * 2 * SPEC.channels + i_c, (b_d_w, b_d_u), m_c, SPEC)


@kernel
def wkv4_totals_kernel(D_W_AND_U, D_W, D_U, slots: tl.int32, SPEC: tl.constexpr):
    """Adds up the segments' shares, in a fixed order. As torch operations this would take the host four calls."""
    _, i_c, m_c = place(SPEC)
    i_rows = tl.arange(0, SPEC.tile)[:, None]
    b_d_w = tl.zeros_like((i_rows + i_c[None, :]).to(tl.float32))  # [tile, channels]
    b_d_u = tl.zeros_like(b_d_w)
    for i_first in range(0, slots, SPEC.tile):
        p_shares = D_W_AND_U + (i_first + i_rows).to(tl.int64) * 2 * SPEC.channels + i_c[None, :]
        m_shares = (i_first + i_rows < slots) & m_c[None, :]
        b_d_w += tl.load(p_shares, mask=m_shares, other=0.0)
        b_d_u += tl.load(p_shares + SPEC.channels, mask=m_shares, other=0.0)
    tl.store(D_W + i_c, tl.sum(b_d_w, axis=0), mask=m_c)
    tl.store(D_U + i_c, tl.sum(b_d_u, axis=0), mask=m_c)
