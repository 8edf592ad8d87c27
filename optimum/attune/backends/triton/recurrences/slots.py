"""Device code that finds a program's tokens, for a batch of rows or of packed sequences alike.

A slot is one block of one sequence's tokens. Tokens are counted through the whole batch.
Names: `i_` an index, `p_` a pointer, `b_` a block of values, `m_` a mask. Upper-case pointers are 16-byte aligned.
"""

import triton
import triton.language as tl

from ..packing import find_sequence, packed_span


@triton.jit
def sequence_span(p_cu_seqlens, tokens, i_sequence):
    """Return (first token, length)."""
    if p_cu_seqlens is None:
        start, length = i_sequence.to(tl.int64) * tokens, tokens
    else:
        start, length = packed_span(p_cu_seqlens, tokens, i_sequence)
    return start.to(tl.int64), length


@triton.jit
def find_slot(p_cu_seqlens, sequences, tokens, i_slot, block):
    """Return (sequence, its first token, its length, block within it). A packed slot may lie past that length."""
    if p_cu_seqlens is None:
        i_sequence, i_block = i_slot // tl.cdiv(tokens, block), i_slot % tl.cdiv(tokens, block)
        start, length = sequence_span(p_cu_seqlens, tokens, i_sequence)
    else:
        i_sequence, start, length, i_block = find_sequence(p_cu_seqlens, sequences, tokens, i_slot, block)
    return i_sequence.to(tl.int64), start.to(tl.int64), length, i_block


@triton.jit
def first_slot(p_cu_seqlens, tokens, i_sequence, start, block):
    if p_cu_seqlens is None:  # noqa: SIM108  (Triton would compile both sides)
        i_slot = i_sequence.to(tl.int64) * tl.cdiv(tokens, block)
    else:
        i_slot = start // block + i_sequence
    return i_slot


@triton.jit
def exp(x):
    """Cheaper than `tl.exp`, which keeps subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def when(condition, m_block):
    """A scalar `&` a mask, in a form that Triton 3.9's interpreter gives the right type."""
    return tl.where(condition, m_block, False)
