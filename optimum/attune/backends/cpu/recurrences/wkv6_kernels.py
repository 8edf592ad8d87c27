"""wkv6 in chunks. A task is one head of one sequence. Tokens are `[B * T, H, K or V]`, and states `[N * V, H, K]`."""

import numpy as np

from . import chunk
from .launching import FLUSH, kernel_of_views, next_task, swap_flush_flags
from .pairs import CHUNK
from .prefetching import expect
from .tiles import fetch, fill, put


@kernel_of_views
def forward(counter, gates, memories, bounds, scale, inputs, states, out):
    """`states` go in as the initial ones and come out as the final ones."""
    (memory,), (r, k, v, w, u), (state,) = memories, inputs, states
    _, heads, size = v.shape
    running, reads_after = np.intp(0), np.bool_(False)
    flags = swap_flush_flags(FLUSH)
    while True:
        sequence, head = divmod(next_task(counter), heads)
        if sequence >= len(bounds) - 1:
            break
        fetch(gates[chunk.BONUS], u, (0, 1, head), 1.0)
        fetch(memory.states[0], state, (sequence * size, size, head), 1.0)
        for start in range(bounds[sequence], bounds[sequence + 1], CHUNK):
            place = start, min(CHUNK, bounds[sequence + 1] - start), head
            for x in (k, w, v, r, out):
                expect(memory.queue, x, (start + CHUNK, CHUNK, head))
            chunk.load_gates(gates, k, w, place)
            chunk.load_values(memory, v, place)
            fetch(gates[chunk.QUERIES], r, place, 1.0)
            chunk.score_queries(gates, memory, reads_after)
            chunk.read(gates, memory, running, out, place, scale)
            chunk.advance(gates, memory, running, running)
        put(state, (sequence * size, size, head), memory.states[0], 1.0)
    swap_flush_flags(flags)


@kernel_of_views
def backward(counter, gates, memories, bounds, scale, inputs, states, span, d_out, gradients, d_states):
    """`d_states` go in for the final states and come out for the initial ones. `d_u` has a row for each sequence."""
    (memory,), (r, k, v, w, u), (state,) = memories, inputs, states
    (d_r, d_k, d_v, d_w, d_u), (d_state,) = gradients, d_states
    _, heads, size = v.shape
    reads_after, is_first = np.bool_(False), np.bool_(True)
    flags = swap_flush_flags(FLUSH)
    while True:
        sequence, head = divmod(next_task(counter), heads)
        if sequence >= len(bounds) - 1:
            break
        begin, end = bounds[sequence], bounds[sequence + 1]
        last = (end - begin - 1) // CHUNK
        fetch(gates[chunk.BONUS], u, (0, 1, head), 1.0)
        fill(gates[chunk.D_BONUS], 0.0)
        fetch(memory.states[span], state, (sequence * size, size, head), 1.0)
        fetch(memory.states[0], d_state, (sequence * size, size, head), 1.0)
        for index in range(last, -1, -1):
            for earlier in range(chunk.replay_from(index, last, span), index + 1):
                start, before = begin + earlier * CHUNK, chunk.slot(earlier, span)
                place = start, min(CHUNK, end - start), head
                chunk.load_gates(gates, k, w, place)
                chunk.load_values(memory, v, place)
                if earlier < index:
                    for x in (k, w, v):
                        expect(memory.queue, x, (start + CHUNK, CHUNK, head))
                    chunk.advance(gates, memory, before, chunk.slot(earlier + 1, span))
            for x in (k, w, v, r, d_out, d_r, d_v, d_k, d_w):
                expect(memory.queue, x, (start - CHUNK, CHUNK, head))
            chunk.back_from_later(gates, memory, before)
            fetch(gates[chunk.QUERIES], r, place, 1.0)
            chunk.score_queries(gates, memory, reads_after)
            chunk.probe(memory, before, d_out, place, scale)
            chunk.back_from_reader(gates, memory, reads_after, is_first)
            put(d_r, place, memory.matches, 1.0)
            chunk.put_d_values(memory, d_v, place)
            chunk.put_d_gates(gates, d_k, d_w, place)
        put(d_u, (sequence, 1, head), gates[chunk.D_BONUS], 1.0)
        put(d_state, (sequence * size, size, head), memory.states[0], 1.0)
    swap_flush_flags(flags)
