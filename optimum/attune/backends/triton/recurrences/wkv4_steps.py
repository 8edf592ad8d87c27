"""Device code for one token of wkv4. Each thread owns channels and walks through time, so every block is [channels].

A state is (numerator, denominator, top), with both sums scaled by exp(-top).
"""

import triton
import triton.language as tl

from ...base import EMPTY_MAX
from .slots import exp, when

EMPTY_TOP = tl.constexpr(EMPTY_MAX)


@triton.jit
def place(SPEC: tl.constexpr):
    """Return this program's (slot or sequence, channels, their mask)."""
    blocks = (SPEC.channels + SPEC.block_c - 1) // SPEC.block_c
    i_c = tl.program_id(0) % blocks * SPEC.block_c + tl.arange(0, SPEC.block_c)
    return tl.program_id(0) // blocks, i_c, (i_c < SPEC.channels) | (SPEC.channels % SPEC.block_c == 0)


@triton.jit
def load_parts(p_first, m_c, PARTS: tl.constexpr, SPEC: tl.constexpr):
    """The rows of one [PARTS, C] record."""
    parts = ()
    for i_part in tl.static_range(PARTS):
        parts += (tl.load(p_first + i_part * SPEC.channels, mask=m_c, other=1.0),)
    return parts


@triton.jit
def store_parts(p_first, parts, m_c, SPEC: tl.constexpr):
    for i_part in tl.static_range(len(parts)):
        tl.store(p_first + i_part * SPEC.channels, parts[i_part], mask=m_c)


@triton.jit
def initial_state(p_numerator, p_denominator, p_top, i_at, m_c):
    b_zero = tl.zeros(m_c.shape, tl.float32)
    if p_numerator is None:
        state = (b_zero, b_zero, b_zero + EMPTY_TOP)
    else:
        b_numerator = tl.load(p_numerator + i_at, mask=m_c, other=0.0)
        b_denominator = tl.load(p_denominator + i_at, mask=m_c, other=1.0)
        b_top = tl.load(p_top + i_at, mask=m_c, other=0.0)
        # Two tops are subtracted, and that of empty sums would drown a low key.
        m_empty = (b_top == float("-inf")) | ((b_numerator == 0) & (b_denominator == 0))
        state = (b_numerator, b_denominator, tl.where(m_empty, EMPTY_TOP, b_top))
    return state


@triton.jit
def real_tokens(p_key_mask, i_token, left, SPEC: tl.constexpr):
    """For each token of a tile, whether it is among the `left` that remain, and not masked."""
    reals = ()
    for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
        if p_key_mask is None:
            reals += (i_t < left,)
        else:
            reals += (tl.load(p_key_mask + i_token + i_t, mask=i_t < left, other=0) != 0,)
    return reals


@triton.jit
def load_tile(p_first, reals, m_c, other, SPEC: tl.constexpr):
    """A tile's rows, all asked for before the first is used."""
    rows = ()
    for i_t in tl.static_range(tl.constexpr(SPEC.tile)):
        rows += (tl.load(p_first + i_t * SPEC.channels, mask=when(reals[i_t], m_c), other=other),)
    return rows


@triton.jit
def join(state, log_decay, added, b_top):
    """Decay a state, add another, and scale by `b_top`. Return (the sum, the first's factor, the second's)."""
    # In this order the factor makes up for the rounding of the top, which can be larger than a small decay.
    b_past, b_present = exp(state[2] - b_top + log_decay), exp(added[2] - b_top)
    joined = (b_past * state[0] + b_present * added[0], b_past * state[1] + b_present * added[1], b_top)
    return joined, b_past, b_present


@triton.jit
def carried(sums, b_log, added):
    """`sums * exp(b_log) + added` for a pair of sums, in float64: a long sequence joins thousands of segments.

    The factors that add up are those near 1, where a series is exact enough. float64's own exp is slow.
    """
    b_series = 1.0 + (b_log * (1.0 + b_log * (0.5 + b_log * (1 / 6)))).to(tl.float64)
    b_factor = tl.where(tl.abs(b_log) < 1 / 128, b_series, exp(b_log).to(tl.float64))
    return b_factor * sums[0] + added[0].to(tl.float64), b_factor * sums[1] + added[1].to(tl.float64)


@triton.jit
def lead_of(state):
    """The top in two terms, the leading key and its log decay since, so that it is not rounded at every token."""
    return state[2], tl.zeros_like(state[2])


@triton.jit
def advance(state, lead, b_k, b_v, b_w, real):
    """Return the lead after one token, and the results of `join`. A token that is not real has a key of -inf."""
    b_w = tl.where(real, b_w, 0.0)
    b_since = lead[1] + b_w
    m_kept = lead[0] + b_since > b_k
    lead = (tl.where(m_kept, lead[0], b_k), tl.where(m_kept, b_since, 0.0))
    state, b_past, b_present = join(state, b_w, (b_v, 1.0, b_k), lead[0] + lead[1])
    return lead, state, b_past, b_present


@triton.jit
def average(state, b_k, b_v, b_u, real):
    """Return a token's output, and that output's derivatives by the numerator and by the token's value."""
    b_lead = state[2] - b_k - b_u
    b_lesser = exp(-tl.abs(b_lead))
    b_past, b_present = tl.where(b_lead > 0, 1.0, b_lesser), tl.where(b_lead > 0, b_lesser, 1.0)
    b_inverse = tl.where(real, 1.0 / (b_past * state[1] + b_present), 0.0)
    b_past, b_present = b_past * b_inverse, b_present * b_inverse
    return b_past * state[0] + b_present * b_v, b_past, b_present
