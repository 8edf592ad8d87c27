"""The steps of gated linear attention over one chunk of 16 tokens. wkv6 has one such memory, and gsa two.

A token decays the columns of a state `[E, D]` and adds `outer(value, key)`. A query `[D]` reads `state @ query`, and a
probe `[E]` matches `probe @ state`. The gradients are those of the sum of `probe @ state @ query`.
"""

from typing import NamedTuple

import numpy as np

from .launching import helper
from .pairs import CHUNK, decay_keys, differentiate, score
from .tiles import (
    add_column_products,
    add_product,
    decay_and_add_product,
    fetch,
    fill,
    multiply,
    new_tiles,
    put,
    transpose,
)

# The tiles `[CHUNK, D]` of the `gates`, which memories may share.
KEYS, DECAY, LATE_KEYS, CHUNK_DECAY, ONES, BONUS, QUERIES, EARLY_QUERIES = range(8)
D_KEYS, D_LOG, D_BONUS, D_LATE_KEYS, D_CHUNK_DECAY, GATE_TILES = range(8, 14)
VALUES, PROBES, OUT, D_VALUES = range(4)  # in a memory's rows and columns
SCORES, PAIRS, TRANSPOSED = range(3)  # in its squares


class Memory(NamedTuple):
    """Stacks of tiles. State 0 is the running one: the state in forward, and its gradient in backward."""

    states: np.ndarray  # [E, D]
    rows: np.ndarray  # [CHUNK, E]
    columns: np.ndarray  # [E, CHUNK]
    squares: np.ndarray  # [CHUNK, CHUNK]
    matches: np.ndarray  # one tile [CHUNK, D]: `probes @ state`, and later the queries' gradient
    spare: np.ndarray  # one tile [D, CHUNK]
    queue: np.ndarray  # of what to prefetch, which memories share


def new_gates(d: int, dtype: np.dtype) -> np.ndarray:
    gates = new_tiles(GATE_TILES, CHUNK, d, dtype)
    gates[:] = 0
    gates[ONES] = gates[BONUS] = 1
    return gates


def new_memory(states: int, e: int, d: int, dtype: np.dtype, queue: np.ndarray) -> Memory:
    shapes = (states, e, d), (3, CHUNK, e), (4, e, CHUNK), (3, CHUNK, CHUNK), (1, CHUNK, d), (1, d, CHUNK)
    held, rows, columns, squares, (matches,), (spare,) = (new_tiles(*shape, dtype) for shape in shapes)
    squares[SCORES] = 0
    return Memory(held, rows, columns, squares, matches, spare, queue)


@helper
def load_gates(gates, keys, log_decay, place):
    fetch(gates[KEYS], keys, place, 1.0)
    fetch(gates[DECAY], log_decay, place, 1.0)
    decay_keys(gates[LATE_KEYS], gates[KEYS], gates[DECAY], gates[CHUNK_DECAY])


@helper
def load_values(memory, values, place):
    fetch(memory.rows[VALUES], values, place, 1.0)
    transpose(memory.columns[VALUES], memory.rows[VALUES])


@helper
def advance(gates, memory, before, after):
    decay_and_add_product(
        memory.states[after],
        memory.states[before],
        gates[CHUNK_DECAY],
        memory.columns[VALUES],
        gates[LATE_KEYS],
        memory.queue,
    )


@helper
def score_queries(gates, memory, reads_after):
    lead, scores = gates[DECAY if reads_after else ONES], memory.squares[SCORES]
    score(scores, gates[EARLY_QUERIES], gates[QUERIES], lead, gates[KEYS], gates[DECAY], gates[BONUS])


@helper
def read(gates, memory, before, out, place, scale):
    """Write what the scored queries read."""
    transpose(memory.squares[TRANSPOSED], memory.squares[SCORES])
    transpose(memory.spare, gates[EARLY_QUERIES])
    multiply(memory.columns[OUT], memory.states[before], memory.spare, memory.queue)
    add_product(memory.columns[OUT], memory.columns[VALUES], memory.squares[TRANSPOSED], memory.queue)
    transpose(memory.rows[OUT], memory.columns[OUT])
    put(out, place, memory.rows[OUT], scale)


@helper
def probe(memory, before, probes, place, scale):
    """Multiply probes with the state before the chunk and with the chunk's values."""
    fetch(memory.rows[PROBES], probes, place, scale)
    multiply(memory.matches, memory.rows[PROBES], memory.states[before], memory.queue)
    multiply(memory.squares[PAIRS], memory.rows[PROBES], memory.columns[VALUES], memory.queue)


@helper
def back_from_later(gates, memory, before):
    """Start a chunk's gradients with what comes through the state after it."""
    add_product(gates[D_LATE_KEYS], memory.rows[VALUES], memory.states[0], memory.queue)
    add_column_products(gates[D_CHUNK_DECAY], memory.states[before], memory.states[0])
    transpose(memory.spare, gates[LATE_KEYS])
    multiply(memory.columns[D_VALUES], memory.states[0], memory.spare, memory.queue)


@helper
def back_from_reader(gates, memory, reads_after, is_first):
    """Add the gradients from scored queries and their probes. A chunk's first reader decays the state's gradient."""
    transpose(memory.columns[PROBES], memory.rows[PROBES])
    add_product(memory.columns[D_VALUES], memory.columns[PROBES], memory.squares[SCORES], memory.queue)
    if is_first:
        decay_and_add_product(
            memory.states[0],
            memory.states[0],
            gates[CHUNK_DECAY],
            memory.columns[PROBES],
            gates[EARLY_QUERIES],
            memory.queue,
        )
    else:
        add_product(memory.states[0], memory.columns[PROBES], gates[EARLY_QUERIES], memory.queue)
    lead = gates[DECAY if reads_after else ONES]
    gradients = memory.matches, gates[D_KEYS], gates[D_LOG], gates[D_BONUS]
    inputs = gates[QUERIES], lead, gates[KEYS], gates[DECAY], gates[BONUS], memory.squares[PAIRS]
    differentiate(gradients, (gates[D_LATE_KEYS], gates[D_CHUNK_DECAY]), inputs, reads_after)


@helper
def put_d_values(memory, d_values, place):
    transpose(memory.rows[OUT], memory.columns[D_VALUES])
    put(d_values, place, memory.rows[OUT], 1.0)


@helper
def put_d_gates(gates, d_keys, d_log, place):
    put(d_keys, place, gates[D_KEYS], 1.0)
    put(d_log, place, gates[D_LOG], 1.0)
    fill(gates[D_KEYS], 0.0)
    fill(gates[D_LOG], 0.0)


@helper
def slot(index, span):
    """Where backward holds the state before a chunk: every `span`th for good, the others until the next span."""
    return index % span if index % span else span + index // span


@helper
def replay_from(index, last, span):
    """The chunk to start from, to have the state before chunk `index` when going back from `last`."""
    return 0 if index == last else index + 1 - span if index % span == span - 1 else index
