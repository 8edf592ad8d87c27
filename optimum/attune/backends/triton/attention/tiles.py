"""Device code that finds a program's work and moves tiles in and out of memory.

Names: `i_` an index, `p_` a pointer, `b_` a block of values, `m_` a mask.
"""

import triton
import triton.language as tl

SCAN = tl.constexpr(1024)


@triton.jit
def place_program(i_program, lanes, blocks, section):
    """Return (lane, block). A lane is one head of one batch row.

    `section` lanes advance through their blocks together: few enough that their operands stay in L2, and enough
    that the long blocks, which come first, do not trail at the end.
    """
    i_section = i_program // (section * blocks)
    i_within = i_program % (section * blocks)
    width = tl.minimum(section, lanes - i_section * section)
    return i_section * section + i_within % width, i_within // width


@triton.jit
def band(first, last, length, behind, ahead, BOUNDED_BEHIND: tl.constexpr, BOUNDED_AHEAD: tl.constexpr):
    """Position i meets [i - behind, i + ahead] of an axis of `length`.

    Return (lo, hi) that some position in [first, last] meets, and (full_lo, full_hi) that all of them do.
    """
    lo, full_lo = length * 0, length * 0
    hi, full_hi = length, length
    if BOUNDED_BEHIND:
        lo = tl.maximum(first - behind, 0)
        full_lo = last - behind
    if BOUNDED_AHEAD:
        hi = tl.maximum(tl.minimum(last + ahead, length - 1) + 1, 0)
        full_hi = first + ahead + 1
    return lo, hi, full_lo, full_hi


@triton.jit
def real_keys(p_key_mask, lo, hi):
    """Narrow [lo, hi) to its real keys. Also return where their first unbroken run ends."""
    b_first = tl.zeros([SCAN], tl.int32) + hi
    b_run_end = tl.zeros([SCAN], tl.int32) + hi
    b_end = tl.zeros([SCAN], tl.int32)
    for i_first in range(lo, hi, SCAN):
        i_k = i_first + tl.arange(0, SCAN)
        m_real = tl.load(p_key_mask + i_k, mask=i_k < hi, other=0) != 0
        m_next_real = tl.load(p_key_mask + i_k + 1, mask=i_k + 1 < hi, other=0) != 0
        b_first = tl.where(m_real, tl.minimum(b_first, i_k), b_first)
        b_run_end = tl.where(m_real & ~m_next_real, tl.minimum(b_run_end, i_k + 1), b_run_end)
        b_end = tl.where(m_real, i_k + 1, b_end)
    return tl.min(b_first), tl.max(b_end), tl.min(b_run_end)


@triton.jit
def count_tiles(lo, hi, full_lo, full_hi, BLOCK: tl.constexpr):
    """Tile [lo, hi) from `lo`. Return (edge tiles before the full ones, full tiles, all edge tiles).

    A full tile lies within [full_lo, full_hi) and needs no mask.
    """
    total = tl.cdiv(tl.maximum(hi - lo, 0), BLOCK)
    leading = tl.minimum(tl.cdiv(tl.maximum(full_lo - lo, 0), BLOCK), total)
    full = tl.maximum(tl.maximum(tl.minimum(full_hi, hi) - lo, 0) // BLOCK - leading, 0)
    return leading, full, total - full


@triton.jit
def key_tiles(first, last, k_len, behind, ahead, p_key_mask, i_split, splits, SPEC: tl.constexpr):
    """The key tiles of the queries at key positions [first, last]: (lo, hi) and the counts of `count_tiles`."""
    lo, hi, full_lo, full_hi = band(first, last, k_len, behind, ahead, SPEC.window, SPEC.causal or SPEC.window)
    if SPEC.decode:
        share = tl.cdiv(tl.cdiv(tl.maximum(hi - lo, 0), splits), SPEC.block_n) * SPEC.block_n
        lo += i_split * share
        hi = tl.minimum(hi, lo + share)
    if SPEC.key_mask:
        lo, hi, run_end = real_keys(p_key_mask, lo, hi)
        full_hi = tl.minimum(full_hi, run_end)
    leading, full, edges = count_tiles(lo, hi, full_lo, full_hi, SPEC.block_n)
    return lo, hi, leading, full, edges


@triton.jit
def edge_start(i_edge, lo, leading, full, BLOCK: tl.constexpr):
    return lo + tl.where(i_edge < leading, i_edge, i_edge + full) * BLOCK


@triton.jit
def aligned(stride, SPEC: tl.constexpr):
    """The same stride, in a form from which the compiler can see that wide loads are safe."""
    return stride // SPEC.align * SPEC.align


@triton.jit
def load_rows(p_rows, m_rows, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """[rows, BLOCK_DIM] from a pointer per row; zero past DIM, and in rows that `m_rows` (or None) leaves out."""
    i_d = tl.arange(0, BLOCK_DIM)[None, :]
    p_tile = p_rows[:, None] + i_d
    if m_rows is not None:
        b_tile = tl.load(p_tile, mask=m_rows[:, None] & (i_d < DIM), other=0.0)
    elif DIM != BLOCK_DIM:
        b_tile = tl.load(p_tile, mask=i_d < DIM, other=0.0)
    else:
        b_tile = tl.load(p_tile)
    return b_tile


@triton.jit
def store_rows(p_rows, b_tile, m_rows, DIM: tl.constexpr):
    i_d = tl.arange(0, b_tile.shape[1])[None, :]
    tl.store(p_rows[:, None] + i_d, b_tile.to(p_rows.dtype.element_ty), mask=m_rows[:, None] & (i_d < DIM))


@triton.jit
def load_tile(
    source, i_batch, i_head, i_token, m_rows, ROWS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
    SPEC: tl.constexpr,
):  # fmt: skip
    """[ROWS, BLOCK_DIM] from `i_token` on. `source` is (descriptor, pointer, batch, token and head strides)."""
    descriptor, p_base, stride_b, stride_t, stride_h = source
    # The copy engine zero-fills only past the tensor's end. Rows that are masked for another reason may hold NaN.
    if SPEC.tma and (m_rows is None or not (SPEC.key_mask or SPEC.packed)):
        b_tile = descriptor.load([i_batch, i_head, i_token, 0]).reshape(ROWS, BLOCK_DIM)
    else:
        stride_t = aligned(stride_t, SPEC)
        p_first = p_base + i_batch * aligned(stride_b, SPEC) + i_head * aligned(stride_h, SPEC) + i_token * stride_t
        b_tile = load_rows(p_first + tl.arange(0, ROWS) * stride_t.to(tl.int32), m_rows, DIM, BLOCK_DIM)
    return b_tile


@triton.jit
def row_pointers(p_base, stride_b, stride_t, stride_h, i_batch, i_token, i_head, SPEC: tl.constexpr):
    return p_base + (
        i_batch * aligned(stride_b, SPEC) + i_token * aligned(stride_t, SPEC) + i_head * aligned(stride_h, SPEC)
    )
