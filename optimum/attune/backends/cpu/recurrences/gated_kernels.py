"""Gated linear attention in chunks of 16 tokens. A task is one sequence and one head with its group of readers.

A token decays the columns of the state `[E, D]` and adds `outer(value, key)`. A query `[D]` reads `state @ query`, and
a probe `[E]` matches `probe @ state`. Tokens are `[B * T, heads, D or E]`, and states `[N * E, heads, D]`.
`writes` holds the keys, the values and the log decays. A token's own key counts `bonus` `[heads, D]` times.
"""

import numpy as np

from .lanes import LANES, filled, load, store
from .launching import FLUSH, helper, kernel, next_task, swap_flush_flags
from .pairs import CHUNK, decay_keys, differentiate, match, score
from .tiles import add_product, decay_and_add_product, fetch, fill, new_tiles, put, transpose


@helper
def _new_chunk(like, d, e):
    """Tiles for the keys, decays, late keys, the chunk's decay, the values and their transpose."""
    one, size = np.intp(1), np.intp(CHUNK)
    gated, plain = new_tiles(np.intp(4), size, d, like), new_tiles(one, size, e, like)
    return gated[0], gated[1], gated[2], gated[3], plain[0], new_tiles(one, e, size, like)[0]


@helper
def _load_chunk(chunk, writes, place):
    keys, decay, late_keys, chunk_decay, values, values_t = chunk
    fetch(keys, writes[0], place, 1.0)
    fetch(values, writes[1], place, 1.0)
    fetch(decay, writes[2], place, 1.0)
    transpose(values_t, values)
    decay_keys(late_keys, keys, decay, chunk_decay)


@helper
def _read(out, state, values_t, scores, early_queries, spare):
    """`out` `[CHUNK, E]` from the state before the chunk and from the chunk's own values."""
    scores_t, queries_t, out_t = spare
    transpose(scores_t, scores)
    transpose(queries_t, early_queries)
    fill(out_t, 0.0)
    add_product(out_t, state, queries_t)
    add_product(out_t, values_t, scores_t)
    transpose(out, out_t)


@kernel
def forward(counter, bounds, writes, bonus, reads_after, scale, readers, are_probes, out, states):
    """`states` go in as the initial ones and come out as the final ones."""
    _, heads, d = writes[0].shape
    e, group = writes[1].shape[2], readers.shape[1] // heads
    one, two, size = np.intp(1), np.intp(2), np.intp(CHUNK)
    chunk = _new_chunk(out, d, e)
    keys, decay, late_keys, chunk_decay, _, values_t = chunk
    gated, square = new_tiles(np.intp(3), size, d, out), new_tiles(two, size, size, out)
    queries, early_queries, lead, scores = gated[0], gated[1], decay if reads_after else gated[2], square[0]
    plain, state = new_tiles(one, size, e, out)[0], new_tiles(one, e, d, out)[0]
    spare = square[1], new_tiles(one, d, size, out)[0], new_tiles(one, e, size, out)[0]
    fill(lead, 1.0)
    fill(scores, 0.0)

    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= (len(bounds) - 1) * heads:
            break
        sequence, head = task // heads, task % heads
        if bounds[sequence] >= bounds[sequence + 1]:
            continue
        fetch(state, states, (sequence * e, e, head), 1.0)
        for start in range(bounds[sequence], bounds[sequence + 1], CHUNK):
            count = min(CHUNK, bounds[sequence + 1] - start)
            _load_chunk(chunk, writes, (start, count, head))
            for reader in range(head * group, (head + 1) * group):
                place = start, count, reader
                if are_probes:
                    fetch(plain, readers, place, 1.0)
                    fill(queries, 0.0)
                    add_product(queries, plain, state)
                    fill(scores, 0.0)
                    add_product(scores, plain, values_t)
                    match(queries, scores, keys, decay)
                else:
                    fetch(queries, readers, place, 1.0)
                    score(scores, early_queries, queries, lead, keys, decay, bonus[head])
                    _read(plain, state, values_t, scores, early_queries, spare)
                put(out, place, queries if are_probes else plain, scale)
            decay_and_add_product(state, state, chunk_decay, values_t, late_keys)
        put(states, (sequence * e, e, head), state, 1.0)
    swap_flush_flags(flags)


@helper
def _slot(index, span):
    """Where the state before a chunk is: every `span`th for good, and the others until the next span needs the room."""
    return index % span if index % span else span + index // span


@helper
def _replay(history, span, first, last, chunk, writes, begin, head):
    """From the state before chunk `first`, find those up to the one before chunk `last`."""
    _, _, late_keys, chunk_decay, _, values_t = chunk
    for index in range(first, last):
        _load_chunk(chunk, writes, (begin + index * CHUNK, np.intp(CHUNK), head))
        before, after = history[_slot(index, span)], history[_slot(index + 1, span)]
        decay_and_add_product(after, before, chunk_decay, values_t, late_keys)


@helper
def _column_products(out, left, right):
    for column in range(0, left.shape[1], LANES):
        products = filled(left, 0.0)
        for row in range(left.shape[0]):
            products += load(left, (row, column)) * load(right, (row, column))
        store(out, (0, column), products)


@kernel
def backward(
    counter, bounds, writes, bonus, reads_after, scale, all_queries, all_probes, states, span, slots,
    all_d_queries, all_d_probes, d_writes, d_bonus, d_states,
):  # fmt: skip
    """The gradients of the sum of `scale * probe @ state @ query`; those of the probes only if there is room for them.

    `d_states` go in for the final states and come out for the initial ones. `d_bonus` `[tasks, D]` starts as zeros.
    """
    _, heads, d = writes[0].shape
    e, group = writes[1].shape[2], all_queries.shape[1] // heads
    one, size = np.intp(1), np.intp(CHUNK)
    chunk = _new_chunk(states, d, e)
    keys, decay, late_keys, chunk_decay, values, values_t = chunk
    gated, square = new_tiles(np.intp(8), size, d, states), new_tiles(np.intp(3), size, size, states)
    queries, early_queries, lead = gated[0], gated[1], decay if reads_after else gated[2]
    d_queries, d_keys, d_log, d_late_keys, d_chunk_decay = gated[3], gated[4], gated[5], gated[6], gated[7]
    scores, pairs, plain = square[0], square[1], new_tiles(one, size, e, states)[0]
    plain_t, gated_t = new_tiles(np.intp(3), e, size, states), new_tiles(one, d, size, states)[0]
    probes_t, d_values_t, spare = plain_t[0], plain_t[1], (square[2], gated_t, plain_t[2])
    ends = d_late_keys, d_chunk_decay, new_tiles(one, size, 2 * size, states)[0]
    history, d_state = new_tiles(slots, e, d, states), new_tiles(one, e, d, states)[0]
    fill(lead, 1.0)
    fill(scores, 0.0)

    flags = swap_flush_flags(FLUSH)
    while True:
        task = next_task(counter)
        if task >= (len(bounds) - 1) * heads:
            break
        sequence, head = task // heads, task % heads
        begin, end = bounds[sequence], bounds[sequence + 1]
        last = (end - begin - 1) // CHUNK
        fetch(history[span], states, (sequence * e, e, head), 1.0)
        fetch(d_state, d_states, (sequence * e, e, head), 1.0)
        for index in range(last, -1, -1):
            if index == last or index % span == span - 1:
                _replay(history, span, 0 if index == last else index + 1 - span, index, chunk, writes, begin, head)
            state, start = history[_slot(index, span)], begin + index * CHUNK
            count = min(CHUNK, end - start)
            _load_chunk(chunk, writes, (start, count, head))
            for tile in (d_keys, d_log, d_late_keys, d_values_t):
                fill(tile, 0.0)
            add_product(d_late_keys, values, d_state)
            _column_products(d_chunk_decay, state, d_state)
            transpose(gated_t, late_keys)
            add_product(d_values_t, d_state, gated_t)

            for reader in range(head * group, (head + 1) * group):
                place = start, count, reader
                fetch(queries, all_queries, place, 1.0)
                fetch(plain, all_probes, place, scale)
                transpose(probes_t, plain)
                score(scores, early_queries, queries, lead, keys, decay, bonus[head])
                add_product(d_values_t, probes_t, scores)
                if reader == head * group:
                    decay_and_add_product(d_state, d_state, chunk_decay, probes_t, early_queries)
                else:  # What comes from later chunks counts once for the group.
                    add_product(d_state, probes_t, early_queries)
                    fill(d_late_keys, 0.0)
                    fill(d_chunk_decay, 0.0)
                fill(pairs, 0.0)
                add_product(pairs, plain, values_t)
                fill(d_queries, 0.0)
                add_product(d_queries, plain, state)
                inputs = queries, lead, keys, decay
                differentiate((d_queries, d_keys, d_log), ends, inputs, pairs, bonus[head], d_bonus[task], reads_after)
                put(all_d_queries, place, d_queries, 1.0)
                if len(all_d_probes):
                    _read(plain, state, values_t, scores, early_queries, spare)
                    put(all_d_probes, place, plain, scale)

            transpose(plain, d_values_t)
            put(d_writes[0], (start, count, head), d_keys, 1.0)
            put(d_writes[1], (start, count, head), plain, 1.0)
            put(d_writes[2], (start, count, head), d_log, 1.0)
        put(d_states, (sequence * e, e, head), d_state, 1.0)
    swap_flush_flags(flags)
