"""The pairs of tokens within one chunk of gated linear attention. Tiles are `[CHUNK, D]` unless noted.

A pair's weight is a running product of the decays between its tokens, so nothing is divided or subtracted.
`lead` multiplies each query first: its token's decay if it reads the state after its token, or else 1.
"""

from .lanes import LANES, exp_parts, filled, load, load_part, store, total
from .launching import exp, helper, inlined

CHUNK = LANES


@inlined
def _add(tile, row, column, x):
    store(tile, (row, column), load(tile, (row, column)) + x)


@helper
def decay_keys(late_keys, keys, decay, chunk_decay):
    """Turn the logarithms in `decay` into factors, and take the keys to the chunk's end."""
    for d in range(0, keys.shape[1], LANES):
        log_sum, running = filled(keys, 0.0), filled(keys, 1.0)
        for t in range(CHUNK - 1, -1, -1):
            log_decay = load(decay, (t, d))
            factor = exp(log_decay)
            store(decay, (t, d), factor)
            store(late_keys, (t, d), load(keys, (t, d)) * running)
            log_sum += log_decay
            running *= factor
        head, tail = exp_parts(log_sum)
        store(chunk_decay, (0, d), head)
        store(chunk_decay, (1, d), tail)


@helper
def score(scores, early_queries, queries, lead, keys, decay, bonus):
    """Fill the lower triangle of `scores` `[CHUNK, CHUNK]`, and take the queries back to the chunk's start."""
    for i in range(CHUNK):
        own = filled(keys, 0.0)
        for d in range(0, keys.shape[1], LANES):
            query = load(queries, (i, d))
            own += query * load(keys, (i, d)) * load_part(bonus, (d,))
            store(early_queries, (i, d), query * load(lead, (i, d)))
        scores[i, i] = total(own)
    for j in range(CHUNK - 2, -1, -1):
        for i in range(j + 1, CHUNK):
            products = filled(keys, 0.0)
            for d in range(0, keys.shape[1], LANES):
                query = load(early_queries, (i, d))
                products += query * load(keys, (j, d))
                store(early_queries, (i, d), query * load(decay, (j, d)))
            scores[i, j] = total(products)


@helper
def match(matches, pairs, keys, decay):
    """Add the chunk's own tokens to the probes' `matches` with the state before it. `pairs` is `probes @ values.T`."""
    for d in range(0, keys.shape[1], LANES):
        for i in range(CHUNK):
            found = load(matches, (i, d))
            for j in range(i + 1):
                found = found * load(decay, (j, d)) + pairs[i, j] * load(keys, (j, d))
            store(matches, (i, d), found)


@helper
def differentiate(gradients, ends, inputs, pairs, bonus, d_bonus, reads_after):
    """Finish the gradients of the queries, and add to those of the keys, the log decays and the bonus.

    `d_queries` comes as `probes @ state`. In `ends` are the gradients of the late keys and, in row 0, of the chunk's
    decay. Each term of a log decay's gradient has that decay as a factor.
    """
    d_queries, d_keys, d_log = gradients
    d_late_keys, d_chunk_decay, spare = ends
    queries, lead, keys, decay = inputs
    for d in range(0, keys.shape[1], LANES):
        # The state before the chunk is like one more key, ahead of the others.
        running = filled(keys, 1.0)
        for t in range(CHUNK):
            store(spare, (t, 0), running)
            store(spare, (t, LANES), load(queries, (t, d)) * load(lead, (t, d)))
            running *= load(decay, (t, d))
        d_running = load(d_chunk_decay, (0, d))
        for t in range(CHUNK - 1, -1, -1):
            running, d_query = load(spare, (t, 0)), load(d_queries, (t, d))
            d_running *= load(decay, (t, d))
            _add(d_log, t, d, running * d_running)
            d_running += load(spare, (t, LANES)) * d_query
            store(d_queries, (t, d), running * d_query)

        for j in range(CHUNK):
            running = load(keys, (j, d))
            for t in range(j + 1, CHUNK):
                store(spare, (t, 0), running)
                _add(d_queries, t, d, pairs[t, j] * running)
                running *= load(decay, (t, d))
            d_running = load(d_late_keys, (j, d))
            for t in range(CHUNK - 1, j, -1):
                d_running *= load(decay, (t, d))
                _add(d_log, t, d, load(spare, (t, 0)) * d_running)
                d_running += pairs[t, j] * load(spare, (t, LANES))
            _add(d_keys, j, d, d_running)

        weight, d_weight = load_part(bonus, (d,)), filled(keys, 0.0)
        for t in range(CHUNK):
            d_query, key, own = load(d_queries, (t, d)), load(keys, (t, d)), pairs[t, t] * load(queries, (t, d))
            if reads_after:
                _add(d_log, t, d, d_query * load(spare, (t, LANES)))
            store(d_queries, (t, d), d_query * load(lead, (t, d)) + pairs[t, t] * key * weight)
            _add(d_keys, t, d, own * weight)
            d_weight += own * key
        store(d_bonus, (d,), load(d_bonus, (d,)) + d_weight)
