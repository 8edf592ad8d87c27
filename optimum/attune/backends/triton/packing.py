"""Device code that shares packed sequences out among programs."""

import triton
import triton.language as tl


@triton.jit
def find_sequence(p_cu_seqlens, sequences, tokens, i_slot, block):
    """Return (sequence, first token, length, block within it) for one of `tokens // block + sequences` slots.

    Sequence n owns the slots from `cu_seqlens[n] // block + n`, so no table and no host read is needed.
    Whatever `cu_seqlens` holds, the result lies inside [0, tokens].
    """
    i_sequence = 0
    for i_first in range(1, sequences, 128):
        i_n = i_first + tl.arange(0, 128)
        b_start = tl.load(p_cu_seqlens + i_n, mask=i_n < sequences, other=0).to(tl.int32)
        i_sequence += tl.sum(((i_n < sequences) & (b_start // block + i_n <= i_slot)).to(tl.int32))
    start, length = packed_span(p_cu_seqlens, tokens, i_sequence)
    return i_sequence, start, length, tl.maximum(i_slot - start // block - i_sequence, 0)


@triton.jit
def packed_span(p_cu_seqlens, tokens, i_sequence):
    start = tl.minimum(tl.maximum(tl.load(p_cu_seqlens + i_sequence).to(tl.int32), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(p_cu_seqlens + i_sequence + 1).to(tl.int32), start), tokens)
    return start, end - start
