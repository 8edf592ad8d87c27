"""The gated delta rule, token by token. A task is one key head of one sequence.

A state is held as [V, K]. Its rows do not depend on each other, so four at a time go through a whole segment of tokens
while they stay in the nearest cache. Inputs are [B * T, heads, ...], and states outside are [N, Hv, K, V].
"""

import math

import numpy as np

from ...base import L2_NORM_EPS
from .lanes import LANES, filled, load, load_part, store, store_part, total
from .launching import FLUSH, helper, inlined, kernel, next_task, swap_flush_flags
from .tiles import fetch, fill, put, transpose

SEGMENT = 64
ROWS = 4
Q, K, D_Q, D_K = range(4)  # tiles [SEGMENT, K]
V, OUT, D_V, ERRORS = range(4)  # tiles [SEGMENT, V]. In the backward pass, OUT holds its gradient.
DECAY, BETA, Q_NORM, K_NORM, D_G, D_BETA = range(6)  # rows [SEGMENT]


@inlined
def _dot(left, right):
    found = filled(left, 0.0)
    for i in range(0, len(left), LANES):
        found += load(left, (i,)) * load(right, (i,))
    return total(found)


@helper
def _fetch_segment(keyed, valued, gates, inputs, place, normalizes):
    q, k, v, g, beta = inputs
    first, count, head = place
    fetch(valued[V, :count], v, place, 1.0)
    for x, tile, norms in ((q, keyed[Q], gates[Q_NORM]), (k, keyed[K], gates[K_NORM])):
        fetch(tile[:count], x, (first, count, head // (v.shape[1] // q.shape[1])), 1.0)
        for t in range(count if normalizes else 0):
            norms[t] = 1 / math.sqrt(_dot(tile[t], tile[t]) + L2_NORM_EPS)
            for i in range(0, tile.shape[1], LANES):
                store(tile, (t, i), load(tile, (t, i)) * norms[t])
    owed = 1.0  # What rounding took from one decay goes to the next, or a long run of weak ones would drift.
    for t in range(count):
        decay = math.exp(np.float64(g[first + t, head])) * owed
        gates[DECAY, t], gates[BETA, t] = decay, beta[first + t, head]
        owed = decay / gates[DECAY, t] if decay > 0.5 else 1.0


@inlined
def _write_row(after, before, row, i, decay, update, key):
    state = load(before, (row, i)) * decay + key * update
    store(after, (row, i), state)
    return state


@inlined
def _advance(after, before, keyed, valued, gates, t, row):
    """One token for four rows of a state, which begin at its `row`. Returns their products with the query."""
    decay, beta = gates[DECAY, t], gates[BETA, t]
    a = b = c = d = filled(before, 0.0)
    for i in range(0, before.shape[1], LANES):
        key = load(keyed, (K, t, i))
        a, b = a + load(before, (0, i)) * key, b + load(before, (1, i)) * key
        c, d = c + load(before, (2, i)) * key, d + load(before, (3, i)) * key
    for j, known in enumerate((total(a), total(b), total(c), total(d))):
        valued[ERRORS, t, row + j] = valued[V, t, row + j] - decay * known
    errors = valued[ERRORS, t, row:]
    u0, u1, u2, u3 = beta * errors[0], beta * errors[1], beta * errors[2], beta * errors[3]
    a = b = c = d = filled(before, 0.0)
    for i in range(0, before.shape[1], LANES):
        query, key = load(keyed, (Q, t, i)), load(keyed, (K, t, i))
        a += _write_row(after, before, 0, i, decay, u0, key) * query
        b += _write_row(after, before, 1, i, decay, u1, key) * query
        c += _write_row(after, before, 2, i, decay, u2, key) * query
        d += _write_row(after, before, 3, i, decay, u3, key) * query
    return total(a), total(b), total(c), total(d)


@inlined
def _retreat(d_state, after, before, keyed, valued, gates, t, row):
    """`_advance` in reverse. Adds to the gradients of the token's query, key and gates."""
    decay, beta, d_out, errors = gates[DECAY, t], gates[BETA, t], valued[OUT, t, row:], valued[ERRORS, t, row:]
    o0, o1, o2, o3 = d_out[0], d_out[1], d_out[2], d_out[3]
    e0, e1, e2, e3 = errors[0], errors[1], errors[2], errors[3]
    a = b = c = d = filled(before, 0.0)
    for i in range(0, before.shape[1], LANES):
        query, key = load(keyed, (Q, t, i)), load(keyed, (K, t, i))
        s0, s1 = _write_row(d_state, d_state, 0, i, 1, o0, query), _write_row(d_state, d_state, 1, i, 1, o1, query)
        s2, s3 = _write_row(d_state, d_state, 2, i, 1, o2, query), _write_row(d_state, d_state, 3, i, 1, o3, query)
        a, b, c, d = a + s0 * key, b + s1 * key, c + s2 * key, d + s3 * key
        store(keyed, (D_K, t, i), load(keyed, (D_K, t, i)) + (s0 * e0 + s1 * e1 + s2 * e2 + s3 * e3) * beta)
        d_q = load(keyed, (D_Q, t, i)) + load(after, (0, i)) * o0 + load(after, (1, i)) * o1
        store(keyed, (D_Q, t, i), d_q + load(after, (2, i)) * o2 + load(after, (3, i)) * o3)
    z0, z1, z2, z3 = total(a), total(b), total(c), total(d)
    gates[D_BETA, t] += z0 * e0 + z1 * e1 + z2 * e2 + z3 * e3
    for j, z in enumerate((z0, z1, z2, z3)):
        valued[D_V, t, row + j] = beta * z
    r0, r1, r2, r3 = -decay * beta * z0, -decay * beta * z1, -decay * beta * z2, -decay * beta * z3
    a = b = c = d = filled(before, 0.0)
    for i in range(0, before.shape[1], LANES):
        key = load(keyed, (K, t, i))
        s0, s1, s2, s3 = load(before, (0, i)), load(before, (1, i)), load(before, (2, i)), load(before, (3, i))
        store(keyed, (D_K, t, i), load(keyed, (D_K, t, i)) + s0 * r0 + s1 * r1 + s2 * r2 + s3 * r3)
        a += _write_row(d_state, d_state, 0, i, decay, r0, key) * s0
        b += _write_row(d_state, d_state, 1, i, decay, r1, key) * s1
        c += _write_row(d_state, d_state, 2, i, decay, r2, key) * s2
        d += _write_row(d_state, d_state, 3, i, decay, r3, key) * s3
    gates[D_G, t] += total(a + b + c + d)


@helper
def _fetch_state(states, outside):
    """To `states[0]`, through the room of `states[1]`."""
    upright = states[1].reshape(states.shape[2], states.shape[1])
    fetch(upright, outside.reshape(len(outside), 1, outside.shape[1]), (0, len(outside), 0), 1.0)
    transpose(states[0], upright)


@helper
def _put_state(outside, states):
    upright = states[1].reshape(states.shape[2], states.shape[1])
    transpose(upright, states[0])
    put(outside.reshape(len(outside), 1, outside.shape[1]), (0, len(outside), 0), upright, 1.0)


@helper
def _copy_rows(out, rows):
    for row in range(len(rows)):
        for i in range(0, rows.shape[1], LANES):
            store(out, (row, i), load(rows, (row, i)))


@helper
def _add_through_norm(out, place, gradients, rows, norms, normalizes):
    first, count, head = place
    for t in range(count):
        along, norm = (_dot(gradients[t], rows[t]), norms[t]) if normalizes else (0.0, 1.0)
        for i in range(0, rows.shape[1], LANES):
            gradient = (load(gradients, (t, i)) - load(rows, (t, i)) * along) * norm
            store_part(out, (first + t, head, i), load_part(out, (first + t, head, i)) + gradient)


@kernel
def forward(counter, keyed, valued, gates, states, bounds, scale, normalizes, inputs, edges, kept, out):
    """`edges` goes from the initial states to the final ones. `kept`, unless empty, gets each segment's first state."""
    heads, group = inputs[0].shape[1], out.shape[1] // inputs[0].shape[1]
    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= len(edges) * heads:
            break
        n = task // heads
        for head in range(task % heads * group, (task % heads + 1) * group):
            _fetch_state(states, edges[n, head])
            for first in range(bounds[n], bounds[n + 1], SEGMENT):
                count = min(SEGMENT, bounds[n + 1] - first)
                if len(kept):
                    _copy_rows(kept[first // SEGMENT + n, head], states[0])
                _fetch_segment(keyed, valued, gates, inputs, (first, count, head), normalizes)
                for row in range(0, out.shape[2], ROWS):
                    rows = states[0, row : row + ROWS]
                    for t in range(count):
                        for j, read in enumerate(_advance(rows, rows, keyed, valued, gates, t, row)):
                            valued[OUT, t, row + j] = read
                put(out, (first, count, head), valued[OUT], scale)
            _put_state(edges[n, head], states)
    swap_flush_flags(flags)


@kernel
def backward(counter, keyed, valued, gates, states, bounds, scale, normalizes, inputs, edges, kept, d_out, found, past):
    """`edges` goes from the final states' gradients to the initial ones'. `past` is room for [SEGMENT + 1, ROWS, K]."""
    d_q, d_k, d_v, d_g, d_beta = found
    heads, group = d_q.shape[1], d_v.shape[1] // d_q.shape[1]
    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= len(edges) * heads:
            break
        n = task // heads
        for head in range(task % heads * group, (task % heads + 1) * group):
            _fetch_state(states, edges[n, head])
            for index in range((bounds[n + 1] - bounds[n] - 1) // SEGMENT, -1, -1):
                first = bounds[n] + index * SEGMENT
                count = min(SEGMENT, bounds[n + 1] - first)
                _fetch_segment(keyed, valued, gates, inputs, (first, count, head), normalizes)
                fetch(valued[OUT, :count], d_out, (first, count, head), scale)
                for sums in (keyed[D_Q, :count], keyed[D_K, :count], gates[D_G : D_BETA + 1]):
                    fill(sums, 0.0)
                for row in range(0, d_v.shape[2], ROWS):
                    _copy_rows(past[0], kept[first // SEGMENT + n, head, row : row + ROWS])
                    for t in range(count):
                        _advance(past[t + 1], past[t], keyed, valued, gates, t, row)
                    for t in range(count - 1, -1, -1):
                        _retreat(states[0, row : row + ROWS], past[t + 1], past[t], keyed, valued, gates, t, row)
                put(d_v, (first, count, head), valued[D_V], 1.0)
                _add_through_norm(d_q, (first, count, task % heads), keyed[D_Q], keyed[Q], gates[Q_NORM], normalizes)
                _add_through_norm(d_k, (first, count, task % heads), keyed[D_K], keyed[K], gates[K_NORM], normalizes)
                for t in range(count):
                    d_g[first + t, head], d_beta[first + t, head] = gates[D_G, t], gates[D_BETA, t]
            _put_state(edges[n, head], states)
    swap_flush_flags(flags)
