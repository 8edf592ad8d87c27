"""One token of wkv6 or gsa in one launch: each state is read once and written once. Tensors are [B, heads, ..]."""

import triton
import triton.language as tl

from ..launching import kernel
from .slots import exp, when


@triton.jit
def _load_row(p_tensor, i_row, i_columns, DIM: tl.constexpr):
    return tl.load(p_tensor + i_row * DIM + i_columns, mask=i_columns < DIM, other=0.0).to(tl.float32)


@triton.jit
def _advance(
    p_state, p_final, i_state, i_rows, i_columns, b_decay, b_added, stores, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Return a tile of a state, before and after this token. Either pointer may be None."""
    i_at = i_state * (ROWS * COLUMNS) + (i_rows[:, None] * COLUMNS + i_columns[None, :])
    m_tile = (i_rows[:, None] < ROWS) & (i_columns[None, :] < COLUMNS)
    if p_state is None:  # noqa: SIM108  (Triton would compile both sides)
        b_before = tl.zeros_like(b_added)
    else:
        b_before = tl.load(p_state + i_at, mask=m_tile, other=0.0)
    b_after = b_before * b_decay + b_added
    if p_final is not None:
        tl.store(p_final + i_at, b_after, mask=when(stores, m_tile))
    return b_before, b_after


@kernel
def wkv6_step_kernel(R, K, V, W, U, OUT, STATE, FINAL, scale: tl.float32, SPEC: tl.constexpr):
    """A program has one block of one head's values."""
    i_row = (tl.program_id(0) // SPEC.v_blocks).to(tl.int64)
    i_v = tl.program_id(0) % SPEC.v_blocks * SPEC.block_v + tl.arange(0, SPEC.block_v)
    b_v = _load_row(V, i_row, i_v, SPEC.value_dim)
    b_out = tl.zeros_like(b_v)
    for i_first in range(0, SPEC.key_dim, SPEC.block_k):
        i_k = i_first + tl.arange(0, SPEC.block_k)
        b_added = _load_row(K, i_row, i_k, SPEC.key_dim)[:, None] * b_v[None, :]
        b_decay = exp(_load_row(W, i_row, i_k, SPEC.key_dim))[:, None]
        b_seen = _advance(STATE, FINAL, i_row, i_k, i_v, b_decay, b_added, True, SPEC.key_dim, SPEC.value_dim)[0]
        b_seen += _load_row(U, i_row % SPEC.heads, i_k, SPEC.key_dim)[:, None] * b_added
        b_out += tl.sum(_load_row(R, i_row, i_k, SPEC.key_dim)[:, None] * b_seen, 0)
    tl.store(OUT + i_row * SPEC.value_dim + i_v, b_out * scale, mask=i_v < SPEC.value_dim)


@kernel
def gsa_step_kernel(Q, K, V, S, G, OUT, KEYS, VALUES, FINAL_KEYS, FINAL_VALUES, scale: tl.float32, SPEC: tl.constexpr):
    """A program has one query head and all its slots. The first of a group writes the state."""
    i_own = tl.program_id(0).to(tl.int64)
    i_row, stores = i_own // SPEC.group, i_own % SPEC.group == 0
    i_m = tl.arange(0, SPEC.block_m)
    b_s, b_decay = _load_row(S, i_row, i_m, SPEC.slots), exp(_load_row(G, i_row, i_m, SPEC.slots))
    b_scores = tl.zeros_like(b_s)
    for i_first in range(0, SPEC.key_dim, SPEC.block_k):
        i_k = i_first + tl.arange(0, SPEC.block_k)
        b_added = _load_row(K, i_row, i_k, SPEC.key_dim)[:, None] * b_s[None, :]
        b_keys = _advance(
            KEYS, FINAL_KEYS, i_row, i_k, i_m, b_decay[None, :], b_added, stores, SPEC.key_dim, SPEC.slots
        )[1]
        b_scores += tl.sum(_load_row(Q, i_own, i_k, SPEC.key_dim)[:, None] * b_keys, 0)
    b_scores = tl.where(i_m < SPEC.slots, b_scores * scale, float("-inf"))
    b_weights = exp(b_scores - tl.max(b_scores))
    b_weights /= tl.sum(b_weights)
    for i_first in range(0, SPEC.value_dim, SPEC.block_v):
        i_v = i_first + tl.arange(0, SPEC.block_v)
        b_new = b_s[:, None] * _load_row(V, i_row, i_v, SPEC.value_dim)[None, :]
        b_values = _advance(
            VALUES, FINAL_VALUES, i_row, i_m, i_v, b_decay[:, None], b_new, stores, SPEC.slots, SPEC.value_dim
        )[1]
        b_out = tl.sum(b_weights[:, None] * b_values, 0)
        tl.store(OUT + i_own * SPEC.value_dim + i_v, b_out, mask=i_v < SPEC.value_dim)
