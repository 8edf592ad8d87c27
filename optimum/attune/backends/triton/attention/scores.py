"""Device code for a tile of scores, shared by the forward and backward kernels.

Indices come in already broadcast, so the same code serves a [queries, keys] tile and its transpose.
Scores are kept in base 2, because exp2 is the instruction that the hardware has. With a bias they stay in
natural units until their row's maximum is taken off: a bias like -1e9 then rounds them as it does in plain PyTorch,
and alike in every kernel. "Score units" are whichever of the two the kernel uses.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
FLOAT16_LOWEST = tl.constexpr(-65504.0)
BFLOAT16_LOWEST = tl.constexpr(-3.3895313892515355e38)  # Those of the wider types lie below it.


@triton.jit
def tanh(x):
    # 2 sigmoid(2x) - 1 cancels near zero, where the series is exact to float32.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(square < 0.0625, series, 2.0 / (1.0 + tl.exp2(x * (-2.0 * LOG2_E))) - 1.0)


@triton.jit
def load_bias(p_bias_rows, i_k, m_queries, m_keys, SPEC: tl.constexpr):
    """`p_bias_rows` points at key 0 of each query, or of all if they share one row."""
    p_tile = p_bias_rows + i_k * (1 if SPEC.bias_per_key else 0)
    if SPEC.bias_per_query or SPEC.decode:
        b_bias = tl.load(p_tile, mask=m_queries & m_keys, other=0.0)
    else:
        b_bias = tl.load(p_tile, mask=m_keys, other=0.0)
    LOWEST: tl.constexpr = FLOAT16_LOWEST if b_bias.dtype == tl.float16 else BFLOAT16_LOWEST
    return tl.where(b_bias.to(tl.float32) <= LOWEST, -INF, b_bias.to(tl.float32))


@triton.jit
def to_score_units(x, SPEC: tl.constexpr):
    return x if SPEC.bias else x * LOG2_E


@triton.jit
def score_exp(x, SPEC: tl.constexpr):
    """The exponential of a difference of scores."""
    return tl.exp2(x * LOG2_E if SPEC.bias else x)


@triton.jit
def hide(b_scores, m_visible):
    if m_visible is not None:
        b_scores = tl.where(m_visible, b_scores, -INF)
    return b_scores


@triton.jit
def final_scores(b_qk, scale, softcap, b_bias, m_visible, SPEC: tl.constexpr):
    """Return the scores in score units, and the soft cap's slope. `b_bias` and `m_visible` may be None."""
    b_slope = 1.0
    if SPEC.softcap or SPEC.bias:
        if SPEC.softcap:
            b_tanh = tanh(b_qk * (scale / softcap))
            b_scores = b_tanh * to_score_units(softcap, SPEC)
            b_slope = 1.0 - b_tanh * b_tanh
        else:
            b_scores = b_qk * to_score_units(scale, SPEC)
        if SPEC.bias:
            b_scores += b_bias
        b_scores = hide(b_scores, m_visible)
    else:  # Scaling last lets it fuse with the caller's subtraction.
        b_scores = hide(b_qk, m_visible) * (scale * LOG2_E)
    return b_scores, b_slope


@triton.jit
def weights_again(b_scores, b_lse, b_lost, SPEC: tl.constexpr):
    """The softmax weights, from the forward pass's log denominator in score units.

    `b_lost` is read only with a bias. It is what rounding took from that logarithm, in base 2.
    """
    b_log_weights = b_scores - b_lse
    if SPEC.bias:  # A weight is at most 1, but under a bias like -1e9 rounding alone could overflow it.
        b_log_weights = tl.minimum(b_log_weights * LOG2_E - b_lost, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return tl.exp2(b_log_weights)


@triton.jit
def _stir(x):
    """The middle of MurmurHash3's finaliser: every bit of a 32-bit word moves the top bits."""
    x *= 0x85EBCA6B
    return (x ^ (x >> 13)) * 0xC2B2AE35


@triton.jit
def _scramble(x):
    x = _stir(x ^ (x >> 16))
    return x ^ (x >> 16)


@triton.jit
def dropout_keys(seed, i_row):
    """One random word for each (batch, head, query) row. Both arguments are 64-bit."""
    mixed = seed + i_row
    return _scramble(_scramble(mixed.to(tl.uint32)) ^ (mixed >> 32).to(tl.uint32))


@triton.jit
def kept(b_row_keys, i_k, dropout):
    """The dropout mask: a hash of row and key, so that any tiling rebuilds it and none stores it."""
    threshold = tl.minimum(dropout * 16777216.0, 16777215.0).to(tl.uint32) << 8
    return _stir(b_row_keys ^ _scramble(i_k.to(tl.uint32))) >= threshold


@triton.jit
def dropout_gain(dropout):
    return tl.where(dropout < 1.0, 1.0 / tl.maximum(1.0 - dropout, 1e-9), 0.0)
