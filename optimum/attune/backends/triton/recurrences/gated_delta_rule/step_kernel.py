"""One token in one launch: the state is read once and written once."""

import triton
import triton.language as tl

from ...launching import kernel
from ..slots import exp
from .tiles import EPS, state_at


@triton.jit
def unit(b_row):
    return b_row * tl.rsqrt(tl.sum(b_row * b_row) + EPS)


@triton.jit
def advance(b_state, b_q, b_k, b_v, g, beta):
    """Return the output and the next state, in float32. States are [values, keys]."""
    b_state *= exp(g)
    b_update = beta * (b_v - tl.sum(b_state * b_k[None, :], 1))
    b_state += b_update[:, None] * b_k[None, :]
    return tl.sum(b_state * b_q[None, :], 1), b_state


@kernel
def step_kernel(Q, K, V, p_g, p_beta, OUT, INITIAL, FINAL, scale: tl.float32, SPEC: tl.constexpr):
    """A program has one block of one head's values. Tensors are [B, heads, ..], and either state may be None."""
    i_row, i_v = (tl.program_id(0) // SPEC.v_blocks).to(tl.int64), tl.program_id(0) % SPEC.v_blocks * SPEC.block_v
    i_keys, i_values = tl.arange(0, SPEC.block_k), i_v + tl.arange(0, SPEC.block_v)
    m_keys, m_values = i_keys < SPEC.key_dim, i_values < SPEC.value_dim
    b_q = tl.load(Q + i_row // SPEC.group * SPEC.key_dim + i_keys, mask=m_keys, other=0.0).to(tl.float32)
    b_k = tl.load(K + i_row // SPEC.group * SPEC.key_dim + i_keys, mask=m_keys, other=0.0).to(tl.float32)
    b_v = tl.load(V + i_row * SPEC.value_dim + i_values, mask=m_values, other=0.0).to(tl.float32)
    g, beta = tl.load(p_g + i_row).to(tl.float32), tl.load(p_beta + i_row).to(tl.float32)
    if SPEC.normalizes:
        b_q, b_k = unit(b_q), unit(b_k)
    if INITIAL is None:
        b_state = tl.full([SPEC.block_v, SPEC.block_k], 0.0, tl.float32)
    else:
        p_state, m_state = state_at(INITIAL, i_row, i_v, False, SPEC)
        b_state = tl.load(p_state, mask=m_state, other=0.0)
    b_out, b_state = advance(b_state, b_q, b_k, b_v, g, beta)
    tl.store(OUT + i_row * SPEC.value_dim + i_values, b_out * scale, mask=m_values)
    if FINAL is not None:
        p_final, m_final = state_at(FINAL, i_row, i_v, False, SPEC)
        tl.store(p_final, b_state, mask=m_final)
