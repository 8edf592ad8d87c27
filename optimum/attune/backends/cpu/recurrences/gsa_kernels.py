"""gsa in chunks: a memory of keys and one of values, whose gates are the slots' `s` and `g`.

A task is one key head of one sequence, with its queries. Tokens are `[B * T, heads, K, V or M]`, and states
`[N * K, Hkv, M]` and `[N * V, Hkv, M]`.
"""

import numpy as np

from . import chunk
from .launching import FLUSH, helper, kernel_of_views, next_task, swap_flush_flags
from .pairs import CHUNK, match
from .prefetching import expect
from .tiles import fetch, put, softmax, softmax_back


@helper
def _attend(gates, keys, before, q, place, scale, slots):
    """The slots' weights become the queries of the memory of values."""
    chunk.probe(keys, before, q, place, scale)
    match(gates[chunk.QUERIES], keys.matches, keys.squares[chunk.PAIRS], gates[chunk.KEYS], gates[chunk.DECAY])
    softmax(gates[chunk.QUERIES], slots)


@kernel_of_views
def forward(counter, gates, memories, bounds, scale, inputs, states, out):
    """`states` go in as the initial ones and come out as the final ones."""
    (keys, values), (q, k, v, s, g) = memories, inputs
    _, heads, slots = s.shape
    group, sizes = q.shape[1] // heads, (k.shape[2], v.shape[2])
    running, reads_after = np.intp(0), np.bool_(True)
    flags = swap_flush_flags(FLUSH)
    while True:
        sequence, head = divmod(next_task(counter), heads)
        if sequence >= len(bounds) - 1:
            break
        for part in range(2):
            fetch(memories[part].states[0], states[part], (sequence * sizes[part], sizes[part], head), 1.0)
        for start in range(bounds[sequence], bounds[sequence + 1], CHUNK):
            count = min(CHUNK, bounds[sequence + 1] - start)
            for x in (s, g, k, v):
                expect(keys.queue, x, (start + CHUNK, CHUNK, head))
            chunk.load_gates(gates, s, g, (start, count, head))
            chunk.load_values(keys, k, (start, count, head))
            chunk.load_values(values, v, (start, count, head))
            for reader in range(head * group, (head + 1) * group):
                for x in (q, out):
                    expect(keys.queue, x, (start + CHUNK, CHUNK, reader))
                _attend(gates, keys, running, q, (start, count, reader), scale, slots)
                chunk.score_queries(gates, values, reads_after)
                chunk.read(gates, values, running, out, (start, count, reader), 1.0)
            chunk.advance(gates, values, running, running)
            chunk.advance(gates, keys, running, running)
        for part in range(2):
            put(states[part], (sequence * sizes[part], sizes[part], head), memories[part].states[0], 1.0)
    swap_flush_flags(flags)


@kernel_of_views
def backward(counter, gates, memories, bounds, scale, inputs, states, span, d_out, gradients, d_states):
    """`d_states` go in for the final states and come out for the initial ones."""
    (keys, values), (q, k, v, s, g), (d_q, d_k, d_v, d_s, d_g) = memories, inputs, gradients
    _, heads, slots = s.shape
    group, sizes = q.shape[1] // heads, (k.shape[2], v.shape[2])
    reads_after = np.bool_(True)
    flags = swap_flush_flags(FLUSH)
    while True:
        sequence, head = divmod(next_task(counter), heads)
        if sequence >= len(bounds) - 1:
            break
        begin, end = bounds[sequence], bounds[sequence + 1]
        last = (end - begin - 1) // CHUNK
        for part in range(2):
            rows = sequence * sizes[part], sizes[part], head
            fetch(memories[part].states[span], states[part], rows, 1.0)
            fetch(memories[part].states[0], d_states[part], rows, 1.0)
        for index in range(last, -1, -1):
            for earlier in range(chunk.replay_from(index, last, span), index + 1):
                start, before = begin + earlier * CHUNK, chunk.slot(earlier, span)
                count = min(CHUNK, end - start)
                for x in (s, g, k, v):
                    expect(keys.queue, x, (start + CHUNK if earlier < index else start - CHUNK, CHUNK, head))
                chunk.load_gates(gates, s, g, (start, count, head))
                for part in range(2):
                    chunk.load_values(memories[part], inputs[1 + part], (start, count, head))
                    if earlier < index:
                        chunk.advance(gates, memories[part], before, chunk.slot(earlier + 1, span))
                    else:
                        chunk.back_from_later(gates, memories[part], before)
            for x in (d_k, d_v, d_s, d_g):
                expect(keys.queue, x, (start, count, head))
            for reader in range(head * group, (head + 1) * group):
                place, is_first = (start, count, reader), reader == head * group
                for x in (q, d_out, d_q):
                    expect(keys.queue, x, (start - CHUNK, CHUNK, reader))
                _attend(gates, keys, before, q, place, scale, slots)
                chunk.score_queries(gates, values, reads_after)
                chunk.probe(values, before, d_out, place, 1.0)
                chunk.back_from_reader(gates, values, reads_after, is_first)
                softmax_back(gates[chunk.QUERIES], values.matches)
                chunk.score_queries(gates, keys, reads_after)
                chunk.read(gates, keys, before, d_q, place, scale)
                chunk.back_from_reader(gates, keys, reads_after, is_first)
            chunk.put_d_values(keys, d_k, (start, count, head))
            chunk.put_d_values(values, d_v, (start, count, head))
            chunk.put_d_gates(gates, d_s, d_g, (start, count, head))
        for part in range(2):
            put(d_states[part], (sequence * sizes[part], sizes[part], head), memories[part].states[0], 1.0)
    swap_flush_flags(flags)
