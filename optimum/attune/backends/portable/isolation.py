"""Keeps packed sequences that share a tile apart when their values are not finite.

A weight of zero does not cancel inf or NaN, so a matrix product would carry them to every sequence in the tile. They
are taken out of its operand, and put into the results of their own sequence afterwards.
"""

from torch import Tensor

from .tiles import Visibility


def finite_part(x: Tensor) -> Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)  # `restore_non_finite` undoes this.


def restore_non_finite(visibility: Visibility, result: Tensor, operand: Tensor) -> None:
    """Make `result` NaN in each sequence and key head where `operand` is not finite. Both are [1, T, heads, D]."""
    problem, sequence = visibility.problem, visibility.sequence
    assert problem.cu_seqlens is not None
    _, tokens, kv_heads, _ = problem.k.shape
    zero_or_nan = (operand * 0.0).reshape(tokens, kv_heads, -1).sum(dim=2, dtype=visibility.dtype)
    by_sequence = zero_or_nan.new_zeros(problem.cu_seqlens.shape[0] + 1, kv_heads).index_add_(0, sequence, zero_or_nan)
    result.view(tokens, kv_heads, -1).add_(by_sequence.index_select(0, sequence)[..., None].to(result.dtype))
