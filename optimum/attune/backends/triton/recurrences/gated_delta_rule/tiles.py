"""Device code that the chunked kernels share.

Within a chunk of C tokens that starts from the state S, with q and k scaled and normalised:

    since[i]    the decay from the chunk's start through token i
    until[j]    the decay after token j, to the chunk's end
    decay[i, j] the decay after token j through token i

    inverse = (I + strictly_lower(decay * k k^T * beta[j]))^-1
    scores  = lower(decay * q k^T * beta[j])
    errors  = inverse (v - since * k S)            each token's v - k S, just before its update
    out     = since * q S + scores errors
    S'      = since[-1] * S + (until * beta * k)^T errors

Products read q and k as they were given. Their scale and norms go into the factors that multiply the results.
"""

import triton
import triton.language as tl

from ....base import L2_NORM_EPS

EPS = tl.constexpr(L2_NORM_EPS)

# The rows of FACTORS, float32 [chunks, Hv, FACTOR_ROWS, C].
COARSE_LOG = tl.constexpr(0)  # With the next row, log2(since). See `pairs_kernel.running_logs`.
FINE_LOG = tl.constexpr(1)
Q_NORM = tl.constexpr(2)  # 1 / |q|, or 1
K_NORM = tl.constexpr(3)
Q_READS = tl.constexpr(4)  # since * scale / |q|
K_READS = tl.constexpr(5)  # since / |k|
K_WRITES = tl.constexpr(6)  # until * beta / |k|
K_UNTIL = tl.constexpr(7)  # until / |k|
SINCE = tl.constexpr(8)
FACTOR_ROWS = tl.constexpr(9)


@triton.jit
def _rows(p_tensor, i_row, left, i_first, HEADS: tl.constexpr, DIM: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr):
    """[C, BLOCK] of a [tokens, HEADS, DIM] tensor, from the row `token * HEADS + head`, with `left` tokens to go."""
    i_t, i_d = tl.arange(0, C)[:, None], i_first + tl.arange(0, BLOCK)[None, :]
    return p_tensor + i_row * DIM + (i_t * (HEADS * DIM) + i_d), (i_t < left) & ((i_d < DIM) | (DIM % BLOCK == 0))


@triton.jit
def load_keys(p_tensor, i_token, left, i_head, SPEC: tl.constexpr):
    """[C, block_k]: the queries or keys that value head `i_head` reads."""
    i_row = i_token * SPEC.heads + i_head // SPEC.group
    p_tile, m_tile = _rows(p_tensor, i_row, left, 0, SPEC.heads, SPEC.key_dim, SPEC.chunk, SPEC.block_k)
    return tl.load(p_tile, mask=m_tile, other=0.0)


@triton.jit
def store_keys(p_tensor, b_tile, i_token, left, i_head, SPEC: tl.constexpr):
    """To [tokens, Hv, K]: each value head has its own share of a gradient."""
    i_row = i_token * SPEC.value_heads + i_head
    p_tile, m_tile = _rows(p_tensor, i_row, left, 0, SPEC.value_heads, SPEC.key_dim, SPEC.chunk, SPEC.block_k)
    tl.store(p_tile, b_tile.to(p_tensor.dtype.element_ty), mask=m_tile)


@triton.jit
def _values(p_tensor, i_token, left, i_head, i_v, SPEC: tl.constexpr):
    i_row = i_token * SPEC.value_heads + i_head
    return _rows(p_tensor, i_row, left, i_v, SPEC.value_heads, SPEC.value_dim, SPEC.chunk, SPEC.block_v)


@triton.jit
def load_values(p_tensor, i_token, left, i_head, i_v, SPEC: tl.constexpr):
    """[C, block_v], from the channel `i_v`."""
    p_tile, m_tile = _values(p_tensor, i_token, left, i_head, i_v, SPEC)
    return tl.load(p_tile, mask=m_tile, other=0.0)


@triton.jit
def store_values(p_tensor, b_tile, i_token, left, i_head, i_v, SPEC: tl.constexpr):
    p_tile, m_tile = _values(p_tensor, i_token, left, i_head, i_v, SPEC)
    tl.store(p_tile, b_tile.to(p_tensor.dtype.element_ty), mask=m_tile)


@triton.jit
def gates_at(p_tensor, i_token, left, i_head, SPEC: tl.constexpr):
    """The pointers and the mask of [C] in a [tokens, Hv] tensor."""
    i_t = tl.arange(0, SPEC.chunk)
    return p_tensor + (i_token * SPEC.value_heads + i_head) + i_t * SPEC.value_heads, i_t < left


@triton.jit
def load_gates(p_tensor, i_token, left, i_head, SPEC: tl.constexpr):
    p_gates, m_gates = gates_at(p_tensor, i_token, left, i_head, SPEC)
    return tl.load(p_gates, mask=m_gates, other=0.0).to(tl.float32)


@triton.jit
def factors_at(FACTORS, i_lane, ROW: tl.constexpr, SPEC: tl.constexpr):
    """A lane is one head of one chunk: `slot * Hv + head`."""
    return FACTORS + (i_lane * FACTOR_ROWS + ROW) * SPEC.chunk + tl.arange(0, SPEC.chunk)


@triton.jit
def factors(FACTORS, i_lane, ROW: tl.constexpr, SPEC: tl.constexpr):
    return tl.load(factors_at(FACTORS, i_lane, ROW, SPEC))


@triton.jit
def last_factor(FACTORS, i_lane, ROW: tl.constexpr, SPEC: tl.constexpr):
    return tl.load(FACTORS + (i_lane * FACTOR_ROWS + ROW + 1) * SPEC.chunk - 1)


@triton.jit
def pairs_at(p_pairs, i_lane, SPEC: tl.constexpr):
    """[C, C] of [chunks, Hv, C, C]."""
    i_t = tl.arange(0, SPEC.chunk)
    return p_pairs + i_lane * (SPEC.chunk * SPEC.chunk) + (i_t[:, None] * SPEC.chunk + i_t[None, :])


@triton.jit
def inverse_at(INVERSES, i_lane, TERM: tl.constexpr, SPEC: tl.constexpr):
    """In half precision it is the sum of two terms. With parallel keys, its rounding would outweigh all the others."""
    return pairs_at(INVERSES, 2 * i_lane + TERM if SPEC.half else i_lane, SPEC)


@triton.jit
def remainder(b_tile, dtype: tl.constexpr):
    """What rounding to that dtype loses."""
    return (b_tile - b_tile.to(dtype).to(tl.float32)).to(dtype)


@triton.jit
def state_at(p_states, i_lane, i_v, TRANSPOSED: tl.constexpr, SPEC: tl.constexpr):
    """The pointers and the mask of [block_v, block_k]. The chunks' states are TRANSPOSED, [V, K]; a caller's not."""
    i_values, i_keys = i_v + tl.arange(0, SPEC.block_v)[:, None], tl.arange(0, SPEC.block_k)[None, :]
    i_within = i_values * SPEC.key_dim + i_keys if TRANSPOSED else i_keys * SPEC.value_dim + i_values
    m_values = (i_values < SPEC.value_dim) | (SPEC.value_dim % SPEC.block_v == 0)
    return p_states + i_lane * (SPEC.key_dim * SPEC.value_dim) + i_within, m_values & (i_keys < SPEC.key_dim)


@triton.jit
def pair_decays(b_coarse, b_fine):
    """`decay`, [C, C]; zero above the diagonal."""
    i_t = tl.arange(0, b_coarse.shape[0])
    b_log = (b_coarse[:, None] - b_coarse[None, :]) + (b_fine[:, None] - b_fine[None, :])
    return tl.exp2(tl.where(i_t[:, None] >= i_t[None, :], b_log, float("-inf")))


@triton.jit
def product(b_left, b_right, b_sum, SPEC: tl.constexpr):
    """`b_sum` (or None) plus a matrix product in float32. The left side is rounded to the dtype of the right."""
    return tl.dot(b_left.to(b_right.dtype), b_right, b_sum, input_precision=SPEC.precision)
