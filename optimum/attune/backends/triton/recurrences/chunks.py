"""Device code for one chunk of gated linear attention.

Every result of wkv6 and gsa, forward or backward, is a derivative of one sum over tokens i >= j and channels m:

    a_i[m] * b_j[m] * decay(j, i)[m] * dot(x_i, y_j)

`a` and `b` are the gated sides of the later and the earlier token, [.., M]; `x` and `y` their plain sides, [.., D].

The pairs within a chunk fall into six levels. At a level, blocks of 2 * half tokens each pair their upper half with
their lower half, and the decay splits at the border between them. So every factor is the exponential of gates summed
over a forward range: it is at most 1, nothing cancels, and a gate of -inf gives 0. Those sums are a matrix product
with one of the 0/1 matrices of `patterns.py`.
"""

import triton
import triton.language as tl

from .slots import exp

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(6)
VANISHED = tl.constexpr(-256.0)  # Its exponential is exactly 0, as that of any lower gate; but 0 times it is not NaN.


@triton.jit
def load_chunk(p_tensor, i_token, left, i_head, i_block, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """[CHUNK, BLOCK] of a [tokens, HEADS, DIM] tensor; zero past DIM and past the `left` tokens that remain."""
    p_tile, m_tile = _chunk(p_tensor, i_token, left, i_head, i_block, HEADS, DIM, BLOCK)
    return tl.load(p_tile, mask=m_tile, other=0.0)


@triton.jit
def store_chunk(p_tensor, b_tile, i_token, left, i_head, i_block, HEADS: tl.constexpr, DIM: tl.constexpr):
    p_tile, m_tile = _chunk(p_tensor, i_token, left, i_head, i_block, HEADS, DIM, b_tile.shape[1])
    tl.store(p_tile, b_tile.to(p_tensor.dtype.element_ty), mask=m_tile)


@triton.jit
def _chunk(p_tensor, i_token, left, i_head, i_block, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    i_t, i_d = tl.arange(0, CHUNK)[:, None], i_block * BLOCK + tl.arange(0, BLOCK)[None, :]
    p_tile = p_tensor + (i_token * HEADS + i_head) * DIM + (i_t * (HEADS * DIM) + i_d)
    return p_tile, (i_t < left) & ((i_d < DIM) | (DIM // BLOCK * BLOCK == DIM))


@triton.jit
def load_sides(A, B, m_later, i_token, left, i_own, i_m_block, SPEC: tl.constexpr):
    """Rows of a where `m_later`, else of b, in float32. Loading them for each level spares the registers for both."""
    p_a, m_tile = _chunk(A, i_token, left, i_own, i_m_block, SPEC.all_heads, SPEC.gated, SPEC.block_m)
    p_b = _chunk(B, i_token, left, i_own // SPEC.group, i_m_block, SPEC.heads, SPEC.gated, SPEC.block_m)[0]
    return tl.load(tl.where(m_later, p_a, p_b), mask=m_tile, other=0.0).to(tl.float32)


@triton.jit
def state_tile(p_states, i_state, i_m_block, i_d_block, SPEC: tl.constexpr):
    """The pointers and the mask of [block_m, block_d] in one of many [M, D] states."""
    i_m = i_m_block * SPEC.block_m + tl.arange(0, SPEC.block_m)[:, None]
    i_d = i_d_block * SPEC.block_d + tl.arange(0, SPEC.block_d)[None, :]
    m_rows = (i_m < SPEC.gated) | (SPEC.gated % SPEC.block_m == 0)
    m_columns = (i_d < SPEC.plain) | (SPEC.plain % SPEC.block_d == 0)
    return p_states + i_state * (SPEC.gated * SPEC.plain) + (i_m * SPEC.plain + i_d), m_rows & m_columns


@triton.jit
def load_state(p_states, i_state, i_m_block, i_d_block, SPEC: tl.constexpr):
    p_tile, m_tile = state_tile(p_states, i_state, i_m_block, i_d_block, SPEC)
    return tl.load(p_tile, mask=m_tile, other=0.0)


@triton.jit
def load_bonus(p_bonus, i_head, i_m_block, SPEC: tl.constexpr):
    """[1, block_m]: the weight of a token's pair with itself."""
    i_m = i_m_block * SPEC.block_m + tl.arange(0, SPEC.block_m)[None, :]
    if p_bonus is None:
        b_bonus = tl.full(i_m.shape, 1.0, tl.float32)
    else:
        b_bonus = tl.load(p_bonus + i_head * SPEC.gated + i_m, mask=i_m < SPEC.gated, other=0.0).to(tl.float32)
    return b_bonus


@triton.jit
def operand(b_tile, SPEC: tl.constexpr):
    return b_tile.to(tl.float16 if SPEC.float16 else tl.bfloat16 if SPEC.half else tl.float32)


@triton.jit
def product(b_left, b_right, b_sum, SPEC: tl.constexpr):
    """`b_sum` (or None) plus a matrix product, in float32."""
    return tl.dot(operand(b_left, SPEC), operand(b_right, SPEC), b_sum, input_precision=SPEC.precision)


@triton.jit
def wide_product(b_left, b_right, b_sum, SPEC: tl.constexpr):
    """A `product` with an operand that float16 may not hold. TF32 has its precision, and float32's range."""
    if SPEC.float16:
        b_sum = tl.dot(_as_tf32(b_left), _as_tf32(b_right), b_sum, input_precision="tf32")
    else:
        b_sum = product(b_left, b_right, b_sum, SPEC)
    return b_sum


@triton.jit
def _as_tf32(b_tile):
    """Tensor cores cut the last 13 bits off. The factor makes up for what that takes on average."""
    b_wide = b_tile.to(tl.float32)
    return b_wide * (1 + 2**-11.5) if b_tile.dtype == tl.float32 else b_wide


@triton.jit
def summable(b_g, SPEC: tl.constexpr):
    """Gates as `decay` takes them: operands that add up to them."""
    b_g = tl.where(b_g < VANISHED, tl.full(b_g.shape, VANISHED, b_g.dtype), b_g)
    terms = (operand(b_g, SPEC),)
    if SPEC.half and b_g.dtype != terms[0].dtype:
        terms += (operand(b_g.to(tl.float32) - terms[0].to(tl.float32), SPEC),)
    return terms


@triton.jit
def decay(b_ranges, gates):
    """[CHUNK, block_m]: for each row of `b_ranges`, the decay over the tokens where it is 1."""
    b_log = tl.dot(b_ranges, gates[0], input_precision="tf32x3")
    if len(gates) > 1:
        b_log = tl.dot(b_ranges, gates[1], b_log)
    return exp(b_log)
