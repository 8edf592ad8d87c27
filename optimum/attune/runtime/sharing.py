"""Sequences of a causal batch that begin alike. The layers run on each distinct token once."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def first_occurrences(tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each of `tokens` [M, traits], the one that stands for all that are alike and follow the same tokens.

    `bounds` are those of the sequences, in order. Sorted as words are, each shares the most with its neighbour.
    """
    sources = np.arange(len(tokens))
    spans = sorted(itertools.pairwise(bounds), key=lambda span: tokens[span[0] : span[1]].tobytes())
    for (earlier, earlier_end), (start, end) in itertools.pairwise(spans):
        most = min(earlier_end - earlier, end - start)
        differs = (tokens[earlier : earlier + most] != tokens[start : start + most]).any(1)
        common = differs.argmax() if differs.any() else most
        sources[start : start + common] = sources[earlier : earlier + common]
    return sources


class Sharing(NamedTuple):
    """Between the row of N distinct tokens and the row of M in which every sequence is whole, as attention needs it."""

    sources: Tensor  # [M], into the distinct tokens
    firsts: Tensor  # [N], into the whole sequences

    def to(self, device: torch.device) -> "Sharing":
        return self if device == self.sources.device else Sharing(self.sources.to(device), self.firsts.to(device))

    def spread(self, x: Tensor) -> Tensor:
        """From `[1, N, ...]` to `[1, M, ...]`."""
        return _Spread.apply(x, self.sources)

    def distinct(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.firsts)


class _Spread(torch.autograd.Function):
    """`index_select`, but the gradients of a token's many copies are summed in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor) -> Tensor:
        ctx.sources, ctx.shape = sources, x.shape
        return x.index_select(1, sources)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        wide = d_out.to(torch.promote_types(d_out.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(1, ctx.sources, wide).to(d_out.dtype), None
