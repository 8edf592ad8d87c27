"""The 0/1 matrices [CHUNK, CHUNK] of `chunks.py`. Loading one costs a fraction of computing it in every program.

A row is a token. The matrices are, in order: the gates from the chunk's start to it; those after it to the chunk's end;
for each level, those between it and its border; and for each level, the tokens across that border.
"""

import triton
import triton.language as tl

from ..launching import kernel
from .chunks import CHUNK, LEVELS

SINCE_START, UNTIL_END, TO_BORDER = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ACROSS_BORDER = tl.constexpr(TO_BORDER.value + LEVELS.value)
COUNT: int = ACROSS_BORDER.value + LEVELS.value


@kernel
def patterns_kernel(PATTERNS, own_gate: tl.int32, SPEC: tl.constexpr):
    """`own_gate` is 1 if a token reads the state after its own gate, as in gsa, and 0 if before, as in wkv6."""
    i_pattern = tl.program_id(0)
    i_token = tl.arange(0, CHUNK)[:, None]
    half = 1 << ((i_pattern + LEVELS - TO_BORDER) % LEVELS)
    half = tl.where(i_pattern < TO_BORDER, CHUNK, half)
    m_upper, i_half = ((i_token & half) != 0) | (i_pattern == SINCE_START), i_token & -half
    i_from = tl.where(m_upper, i_half, i_token + 1)
    i_to = tl.where(m_upper, i_token + own_gate, i_half + half)
    if i_pattern >= ACROSS_BORDER:
        i_from, i_to = i_half ^ half, (i_half ^ half) + half
    i_column = tl.arange(0, CHUNK)[None, :]
    tl.store(_pointers(PATTERNS, i_pattern), tl.where((i_column >= i_from) & (i_column < i_to), 1.0, 0.0))


@triton.jit
def _pointers(p_patterns, i_pattern):
    return (
        p_patterns + i_pattern * CHUNK * CHUNK + (tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])
    )


@triton.jit
def pattern(p_patterns, i_pattern):
    return tl.load(_pointers(p_patterns, i_pattern))


@triton.jit
def in_upper_half(level):
    """[CHUNK, 1]: the tokens that are the later side of a level's pairs."""
    return ((tl.arange(0, CHUNK)[:, None] >> level) & 1) != 0
