"""Everything that is fixed when an attention kernel is compiled. No length and no scalar's value is."""

from typing import NamedTuple


class Spec(NamedTuple):
    head_dim: int
    value_dim: int
    block_d: int  # head_dim and value_dim, rounded up to powers of two
    block_dv: int
    align: int  # elements that divide every stride of q, k, v and d_out
    group: int  # query heads per key/value head
    precision: str
    causal: bool
    window: bool
    key_mask: bool
    packed: bool
    softcap: bool
    sinks: bool
    bias: bool
    bias_per_query: bool  # False where the bias is broadcast along that axis
    bias_per_key: bool
    dropout: bool
    row_stats: int  # numbers that the d_q kernel leaves for each query, a power of two
    block_m: int = 0  # queries in a tile
    block_n: int = 0  # keys in a tile
    stat_block: int = 0  # the d_q kernel's block_m, to which it pads each sequence's row statistics
    tma: bool = False  # the operands that stream through the loop come through the tensor copy engine
    decode: bool = False  # a tile's rows are queries x grouped heads, and the keys are split between programs
