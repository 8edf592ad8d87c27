"""Sequences of a causal batch that begin alike. The layers run on each distinct token once."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops._chain import Passes


def may_repeat(ids: np.ndarray, bounds: np.ndarray, least: int) -> bool:
    """False if fewer than `least` tokens can be in shared prefixes, as one token of each sequence shows."""
    # Some two sequences would have this many tokens in common, and so the last of them.
    common = -(-least // max(1, len(bounds) - 2))
    lasts = ids[bounds[:-1][np.diff(bounds) >= common] + common - 1].tolist()
    return len(set(lasts)) < len(lasts)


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

    def spread_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """`spread` for attention's inputs, `[1, H, N, D]`."""
        return _spread_heads(self, query, key, value)

    def distinct(self, x: Tensor) -> Tensor:
        return _distinct(x, self.firsts)

    def around(self, attention: Passes) -> Passes:
        """From those of the whole sequences, attention's passes on the distinct tokens, `[1, N, H, D]`."""
        sources, firsts = self

        def forward(*heads: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
            out, kept = attention.forward(*[it.index_select(1, sources) for it in heads])
            return out.index_select(1, firsts), kept

        def backward(d_out: Tensor, *kept: Any) -> tuple[Tensor, ...]:
            return _head_gradients(self, *attention.backward(_at_firsts(d_out, firsts, sources.shape[0]), *kept))

        return Passes(forward, backward)


def _head_gradients(sharing: Sharing, d_query: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """Of a query's copies only the first has a result that counts, and so a gradient."""
    sources, firsts = sharing
    return d_query.index_select(1, firsts), *[_summed(it, sources, firsts.shape[0]) for it in others]


def _at_firsts(d_out: Tensor, firsts: Tensor, tokens: int) -> Tensor:
    return d_out.new_zeros(1, tokens, *d_out.shape[2:]).index_copy_(1, firsts, d_out)


def _summed(d_out: Tensor, sources: Tensor, tokens: int) -> Tensor:
    wide = d_out.to(torch.promote_types(d_out.dtype, torch.float32))
    return wide.new_zeros(1, tokens, *wide.shape[2:]).index_add_(1, sources, wide).to(d_out.dtype)


class _Spread(torch.autograd.Function):
    """`index_select`, but the gradients of a token's many copies are summed in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor) -> Tensor:
        ctx.sources, ctx.tokens = sources, x.shape[1]
        return x.index_select(1, sources)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return _summed(d_out, ctx.sources, ctx.tokens), None


class _SpreadHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharing: Sharing, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.sharing = sharing
        return tuple(x.transpose(1, 2).index_select(1, sharing.sources).transpose(1, 2) for x in heads)

    @staticmethod
    def backward(ctx: Any, *d_heads: Tensor) -> tuple[Tensor | None, ...]:
        found = _head_gradients(ctx.sharing, *(it.transpose(1, 2) for it in d_heads))
        return None, *(it.transpose(1, 2) for it in found)


class _Distinct(torch.autograd.Function):
    """`index_select` of each row once at most, whose gradient needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, firsts: Tensor) -> Tensor:
        ctx.firsts, ctx.tokens = firsts, x.shape[1]
        return x.index_select(1, firsts)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return _at_firsts(d_out, ctx.firsts, ctx.tokens), None


# `Function.apply` without its Python half, which only serves transforms. Under those no batch is read.
_spread_heads = super(torch.autograd.Function, _SpreadHeads).apply
_distinct = super(torch.autograd.Function, _Distinct).apply
