"""wkv4 token by token, with the state in float64 whatever the dtype, so that 100,000 small decays add up.

A task is one sequence and `width` channels. Tokens are `[B * T, C]`, and a state's parts `[N, C]`.
`real` `[B * T]` is the mask, or empty. The state before every `SPAN`th token is kept in `marks`
`[(B * T - 1) // SPAN, 3, C]`, for backward to start from.
"""

import numpy as np

from ...base import EMPTY_MAX
from .lanes import LANES, exp_parts, filled, load, load_part, store, store_part, where, widened
from .launching import exp, inlined, kernel, next_task
from .prefetching import prefetch

SPAN = 64
AHEAD = 4  # tokens to prefetch by


@inlined
def _read(array, row, channel):
    return widened(load_part(array, (row, channel)))


@inlined
def _get(states, row, lane):
    return load(states, (row, 0, lane)), load(states, (row, 1, lane)), load(states, (row, 2, lane))


@inlined
def _set(states, row, lane, state):
    store(states, (row, 0, lane), state[0])
    store(states, (row, 1, lane), state[1])
    store(states, (row, 2, lane), state[2])


@inlined
def _read_state(parts, sequence, channel):
    return _read(parts[0], sequence, channel), _read(parts[1], sequence, channel), _read(parts[2], sequence, channel)


@inlined
def _first_state(parts, sequence, channel):
    """See `wkv4_top`."""
    numerator, denominator, top = _read_state(parts, sequence, channel)
    size = where(numerator > 0.0, numerator, 0.0 - numerator) + where(denominator > 0.0, denominator, 0.0 - denominator)
    return numerator, denominator, where(size > 0.0, top, EMPTY_MAX)


@inlined
def _take_constants(w_and_u, w, u, first, last):
    for c in range(first, last, LANES):
        store(w_and_u, (0, c - first), load_part(w, (c,)))
        store(w_and_u, (1, c - first), load_part(u, (c,)))


@inlined
def _average(state, key, value, bonus):
    """In the value's dtype: the output, and the weights in it of the state's sums and of the value."""
    numerator, denominator, lead = (
        filled(value, state[0]),
        filled(value, state[1]),
        filled(value, state[2] - key - bonus),
    )
    smaller = exp(where(lead > 0.0, 0.0 - lead, lead))
    past, present = where(lead > 0.0, 1.0, smaller), where(lead > 0.0, smaller, 1.0)
    scale = 1.0 / (past * denominator + present)
    return (past * numerator + present * value) * scale, past * scale, present * scale


@inlined
def _weights(lead, like):
    """Of the state and of the token in the next state. The larger is 1, and their ratio is `exp(lead)`."""
    narrow = filled(like, lead)
    head, tail = exp_parts(where(narrow > 0.0, 0.0 - narrow, narrow))
    smaller = widened(head) + widened(tail)
    return where(lead > 0.0, 1.0, smaller), where(lead > 0.0, smaller, 1.0)


@inlined
def _advanced(state, key, value, log_decay):
    numerator, denominator, top = state
    lead = top - key + log_decay
    kept, share = _weights(lead, value)
    next_top = where(lead > 0.0, top + log_decay, key)
    return kept * numerator + share * widened(value), kept * denominator + share, next_top


@kernel
def forward(counter, bounds, width, real, k, v, w, u, initial, marks, out, final):
    channels = k.shape[1]
    blocks, now = -(-channels // width), np.intp(0)
    states, w_and_u = np.empty((1, 3, width)), np.empty((2, width))
    while True:
        task = next_task(counter)
        if task >= (len(bounds) - 1) * blocks:
            break
        sequence, first = task // blocks, task % blocks * width
        last = min(first + width, channels)
        _take_constants(w_and_u, w, u, first, last)
        for c in range(first, last, LANES):
            _set(states, now, c - first, _first_state(initial, sequence, c))
        for t in range(bounds[sequence], bounds[sequence + 1]):
            mark = t // SPAN - 1
            if t % SPAN == 0 and 0 <= mark < len(marks):
                for part in range(3):
                    for c in range(first, last, LANES):
                        store_part(marks, (mark, part, c), load(states, (now, part, c - first)))
            for c in range(first, last, LANES):
                prefetch(k, t + AHEAD, c)
                prefetch(v, t + AHEAD, c)
                prefetch(out, t + AHEAD, c)
                average = filled(out, 0.0)
                if len(real) == 0 or real[t]:
                    state, key, value = _get(states, now, c - first), _read(k, t, c), load_part(v, (t, c))
                    average = _average(state, key, value, load(w_and_u, (1, c - first)))[0]
                    _set(states, now, c - first, _advanced(state, key, value, load(w_and_u, (0, c - first))))
                store_part(out, (t, c), average)
        for c in range(first, last, LANES):
            numerator, denominator, top = _get(states, now, c - first)
            store_part(final[2], (sequence, c), top)
            rounded = _read(final[2], sequence, c)  # The sums make up for it, or decoding would lose small decays.
            scale = exp(where(top == rounded, 0.0, top - rounded))
            store_part(final[0], (sequence, c), numerator * scale)
            store_part(final[1], (sequence, c), denominator * scale)


@kernel
def backward(counter, bounds, width, real, k, v, w, u, initial, marks, d_out, d_final, d_k, d_v, d_w_and_u, d_initial):
    """`d_w_and_u` `[N, 2, C]` starts as zeros, with rows of whole vectors."""
    channels = k.shape[1]
    blocks, now = -(-channels // width), np.intp(0)
    states, d_states, w_and_u = np.empty((SPAN + 1, 3, width)), np.empty((1, 3, width)), np.empty((2, width))
    while True:
        task = next_task(counter)
        if task >= (len(bounds) - 1) * blocks:
            break
        sequence, first = task // blocks, task % blocks * width
        last = min(first + width, channels)
        _take_constants(w_and_u, w, u, first, last)
        begin, end = bounds[sequence], bounds[sequence + 1]
        while True:
            start = max(begin, (end - 1) // SPAN * SPAN)
            for c in range(first, last, LANES):
                if start == begin:
                    _set(states, now, c - first, _first_state(initial, sequence, c))
                else:
                    for part in range(3):
                        store(states, (0, part, c - first), load_part(marks, (start // SPAN - 1, part, c)))
            for t in range(start, end):
                for c in range(first, last, LANES):
                    prefetch(k, t + AHEAD, c)
                    prefetch(v, t + AHEAD, c)
                    state = _get(states, t - start, c - first)
                    if len(real) == 0 or real[t]:
                        state = _advanced(state, _read(k, t, c), load_part(v, (t, c)), load(w_and_u, (0, c - first)))
                    _set(states, t - start + 1, c - first, state)
            if end == bounds[sequence + 1]:
                # The final maximum scales the final sums. Its gradient goes back to the key that set it.
                for c in range(first, last, LANES):
                    numerator, denominator, _ = _get(states, max(end - start, 0), c - first)
                    d_numerator, d_denominator, d_top = _read_state(d_final, sequence, c)
                    d_top -= d_numerator * numerator + d_denominator * denominator
                    _set(d_states, now, c - first, (d_numerator, d_denominator, d_top))

            for t in range(end - 1, start - 1, -1):
                for c in range(first, last, LANES):
                    prefetch(d_out, t - AHEAD, c)
                    prefetch(d_k, t - AHEAD, c)
                    prefetch(d_v, t - AHEAD, c)
                    d_key = d_value = filled(d_k, 0.0)
                    if len(real) == 0 or real[t]:
                        log_decay, bonus = load(w_and_u, (0, c - first)), load(w_and_u, (1, c - first))
                        token = _read(k, t, c), load_part(v, (t, c)), log_decay, bonus
                        state, d_state = _get(states, t - start, c - first), _get(d_states, now, c - first)
                        d_key, d_value, d_w, d_u, d_state = _step_back(state, token, load_part(d_out, (t, c)), d_state)
                        _set(d_states, now, c - first, d_state)
                        store(d_w_and_u, (sequence, 0, c), load(d_w_and_u, (sequence, 0, c)) + d_w)
                        store(d_w_and_u, (sequence, 1, c), load(d_w_and_u, (sequence, 1, c)) + d_u)
                    store_part(d_k, (t, c), d_key)
                    store_part(d_v, (t, c), d_value)
            if start == begin:
                break
            end = start

        for c in range(first, last, LANES):
            numerator, denominator, _ = _get(states, now, c - first)
            d_numerator, d_denominator, d_top = _get(d_states, now, c - first)
            store_part(d_initial[0], (sequence, c), d_numerator)
            store_part(d_initial[1], (sequence, c), d_denominator)
            store_part(d_initial[2], (sequence, c), d_top + (d_numerator * numerator + d_denominator * denominator))


@inlined
def _step_back(state, token, d_out, d_state):
    """The gradients of the token's four inputs and of the state before it."""
    numerator, denominator, top = state
    key, value, log_decay, bonus = token
    d_numerator, d_denominator, d_top = d_state
    out, past, present = _average(state, key, value, bonus)
    lead = top - key + log_decay
    kept, share = _weights(lead, value)
    d_earlier_top = where(lead > 0.0, d_top, where(lead == 0.0, 0.5 * d_top, 0.0))

    d_past, wide_value = d_out * past, widened(value)
    d_bonus = d_past * present * filled(value, wide_value * denominator - numerator)
    d_key = d_bonus + filled(value, share * (d_numerator * wide_value + d_denominator) + (d_top - d_earlier_top))
    d_value = d_out * present + filled(value, share * d_numerator)
    d_log_decay = kept * (d_numerator * numerator + d_denominator * denominator) + d_earlier_top
    d_earlier = kept * d_numerator + widened(d_past), kept * d_denominator - widened(d_past * out), d_earlier_top
    return d_key, d_value, d_log_decay, widened(d_bonus), d_earlier
