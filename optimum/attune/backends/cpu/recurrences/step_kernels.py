"""One token of wkv6 or gsa, with no chunk. A task is one head of one sequence. Shapes are the operations' own."""

import numpy as np

from .lanes import LANES, filled, load_part, store_part
from .launching import FLUSH, exp, helper, kernel, next_task, swap_flush_flags
from .tiles import softmax


@helper
def _exponentiate(out, x):
    for i in range(0, len(x), LANES):
        store_part(out, (i,), exp(load_part(x, (i,))))


@helper
def _write_rows(after, before, decay, shares, value):
    for row in range(len(before)):
        for i in range(0, len(value), LANES):
            added = shares[row] * load_part(value, (i,))
            store_part(after, (row, i), decay[row] * load_part(before, (row, i)) + added)


@helper
def _mix_rows(out, weights, state, scale):
    for i in range(0, len(out), LANES):
        found = filled(state, 0.0)
        for row in range(len(state)):
            found += weights[row] * load_part(state, (row, i))
        store_part(out, (i,), found * scale)


@kernel
def wkv6(counter, scale, r, k, v, w, u, before, out, after):
    batch, _, heads, size = r.shape
    decay = np.empty(size, r.dtype)
    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= batch * heads:
            break
        b, h = task // heads, task % heads
        _mix_rows(out[b, 0, h], r[b, 0, h], before[b, h], scale)
        own = 0.0
        for i in range(size):
            own += r[b, 0, h, i] * u[h, i] * k[b, 0, h, i]
        for i in range(v.shape[3]):
            out[b, 0, h, i] += scale * own * v[b, 0, h, i]
        _exponentiate(decay, w[b, 0, h])
        _write_rows(after[b, h], before[b, h], decay, k[b, 0, h], v[b, 0, h])
    swap_flush_flags(flags)


@kernel
def gsa(counter, scale, q, k, v, s, g, keys, values, out, next_keys, next_values):
    batch, _, heads, slots = s.shape
    group = q.shape[2] // heads
    decay, tile = np.empty(slots, q.dtype), np.empty((1, slots + -slots % LANES), q.dtype)
    weights = tile[0, :slots]
    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= batch * heads:
            break
        b, h = task // heads, task % heads
        _exponentiate(decay, g[b, 0, h])
        for row in range(k.shape[3]):
            for m in range(0, slots, LANES):
                kept = load_part(decay, (m,)) * load_part(keys, (b, h, row, m))
                store_part(next_keys, (b, h, row, m), kept + k[b, 0, h, row] * load_part(s, (b, 0, h, m)))
        _write_rows(next_values[b, h], values[b, h], decay, s[b, 0, h], v[b, 0, h])
        for reader in range(h * group, (h + 1) * group):
            _mix_rows(weights, q[b, 0, reader], next_keys[b, h], scale)
            softmax(tile, slots)
            _mix_rows(out[b, 0, reader], weights, next_values[b, h], 1.0)
    swap_flush_flags(flags)
