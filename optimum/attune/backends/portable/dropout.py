"""Attention dropout as a hash of the seed and the position, so that any tile's mask can be rebuilt on any device."""

import torch
from torch import Tensor

from ..kernels.attention import AttentionProblem

# Odd, with well-spread bits. Products wrap round in int32.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97, 0x2C1B3C6D)


def _scrambled(x: Tensor) -> Tensor:
    """A permutation of the int32 values in which each bit of the input moves every bit of the output."""
    for multiplier in _MULTIPLIERS:
        x = (x ^ ((x >> 16) & 0xFFFF)) * multiplier
    return x ^ ((x >> 16) & 0xFFFF)


class DropoutMask:
    """Each row draws two random odd numbers and each key one, which leaves five cheap passes over a tile."""

    def __init__(self, problem: AttentionProblem) -> None:
        assert problem.seed is not None
        batch, q_len, heads, _ = problem.q.shape
        rows, k_len = batch * heads * q_len, problem.k.shape[1]
        low, high = (problem.seed & 0x7FFFFFFF).int(), (problem.seed >> 31).int()
        counter = torch.arange(2 * rows + k_len, device=low.device).int()
        draws = _scrambled(counter * (2 * low + 1) + high) | 1
        self._row_draws = draws[: 2 * rows].view(2, batch, heads, q_len, 1)
        self._key_draws = draws[2 * rows :]
        self._threshold = min(round(problem.dropout * 2**32), 2**32 - 1) - 2**31
        self.gain = 1.0 / (1.0 - problem.dropout) if problem.dropout < 1.0 else 0.0

    def kept(self, batch: slice, heads: slice, rows: slice, keys: slice) -> Tensor:
        """int32 [batch, heads, rows, keys]: 1 for a weight that stays, else 0."""
        first, second = self._row_draws[:, batch, heads, rows]
        x = first * self._key_draws[keys]
        x ^= x >> 15
        return x.mul_(second).ge_(self._threshold)
