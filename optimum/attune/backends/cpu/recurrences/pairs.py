"""The pairs of tokens within one chunk of gated linear attention. Tiles are `[CHUNK, D]` unless noted.

A pair's weight is a running product of the decays between its tokens, so nothing is divided or subtracted.
`lead` multiplies each query first: its token's decay if it reads the state after its token, or else 1.
A token's own key counts `bonus` (row 0) times. `pairs` `[CHUNK, CHUNK]` is `probes @ values.T`.
"""

from .lanes import LANES, exp_parts, filled, load, store, total
from .launching import exp, helper

CHUNK = LANES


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
            own += query * load(keys, (i, d)) * load(bonus, (0, d))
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
def match(matches, from_state, pairs, keys, decay):
    """Add the chunk's tokens to what the probes match in the state before it."""
    for i in range(CHUNK):
        for d in range(0, keys.shape[1], LANES):
            found = load(from_state, (i, d))
            for j in range(i + 1):
                found = found * load(decay, (j, d)) + pairs[i, j] * load(keys, (j, d))
            store(matches, (i, d), found)


@helper
def differentiate(gradients, from_later, inputs, reads_after):
    """Finish the gradients of the queries, which come as `probes @ state`, and add to the others.

    `from_later` has the gradients of the late keys and (row 0) of the chunk's decay. They are counted once: both end as
    zeros. Each term of a log decay's gradient has that decay as a factor.
    """
    d_queries, d_keys, d_log, d_bonus = gradients
    d_decayed_keys, d_chunk_decay = from_later
    queries, lead, keys, decay, bonus, pairs = inputs
    for d in range(0, keys.shape[1], LANES):
        d_running, d_weight = load(d_chunk_decay, (0, d)), load(d_bonus, (0, d))
        for t in range(CHUNK - 1, -1, -1):
            factor, query = load(decay, (t, d)), load(queries, (t, d)) * load(lead, (t, d))
            d_factor, d_query = d_running, load(d_queries, (t, d))
            d_running = d_running * factor + query * d_query
            for j in range(t):
                key, between, d_key = load(keys, (j, d)), load(decay, (j, d)), load(d_decayed_keys, (j, d))
                d_factor = d_factor * between + key * d_key
                d_query = d_query * between + key * pairs[t, j]
                store(d_decayed_keys, (j, d), d_key * factor + query * pairs[t, j])

            d_own, own = pairs[t, t] * load(bonus, (0, d)), load(keys, (t, d))
            through_lead = d_query * query if reads_after else filled(keys, 0.0)
            store(d_log, (t, d), load(d_log, (t, d)) + d_factor * factor + through_lead)
            store(d_queries, (t, d), d_query * load(lead, (t, d)) + d_own * own)
            store(d_keys, (t, d), load(d_keys, (t, d)) + load(d_decayed_keys, (t, d)) + d_own * load(queries, (t, d)))
            store(d_decayed_keys, (t, d), 0.0)
            d_weight += pairs[t, t] * own * load(queries, (t, d))
        store(d_chunk_decay, (0, d), 0.0)
        store(d_bonus, (0, d), d_weight)
