"""Attention, forward and backward, one tile at a time in plain PyTorch."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import AttentionProblem
from .dropout import DropoutMask
from .isolation import finite_part, restore_non_finite
from .tiles import Tile, Visibility, broadcast_part, compute_dtype, lowest_as_minus_inf, size

# Scores are kept in base 2: on a CPU, exp is some twenty times slower at -inf, and exp2 is not. With a bias
# they stay in natural units until the row's peak is off, so that one like -1e9 rounds them as in plain PyTorch.
_LOG2_E = math.log2(math.e)


def blank_lse(problem: AttentionProblem) -> Tensor:
    """`lse` as it is for rows that see nothing."""
    batch, q_len, heads, _ = problem.q.shape
    return problem.q.new_full((batch, heads, q_len), math.inf, dtype=compute_dtype(problem.q.dtype))


class _Softmax(NamedTuple):
    """One tile's weights before normalisation, as [batch, heads, rows, ...]."""

    queries: Tensor  # Already scaled, as matrices.
    weights: Tensor
    peak: Tensor
    total: Tensor  # At least 1, or 0 for a row that sees nothing.
    capped: Tensor | None  # The soft cap's tanh.
    hidden: Tensor | None  # Where the tile was filled and not added to, to isolate its sequences.


class TiledAttention:
    """Computes the tiles that it is given, which must not share a query. Queries in no tile see nothing.

    With `isolates`, which needs `cu_seqlens`, even values that are not finite stay in their own sequence.
    """

    def __init__(self, visibility: Visibility, isolates: bool) -> None:
        self.visibility, self.isolates = visibility, isolates
        self.problem = problem = visibility.problem
        self.dtype = visibility.dtype
        self.group = problem.q.shape[2] // problem.k.shape[2]
        self.keys, self.values = self._heads_first(problem.k), self._heads_first(problem.v)
        self.dropout = DropoutMask(problem) if problem.dropout else None
        self.score_unit = _LOG2_E if problem.bias is None else 1.0
        # What turns the product of q and k into a score, or into the argument of the soft cap's tanh.
        self.unit = self.score_unit if problem.softcap is None else 1.0 / problem.softcap

    def forward(self, tiles: Iterable[Tile]) -> tuple[Tensor, Tensor]:
        q, lse = self.problem.q, blank_lse(self.problem)
        out = q.new_zeros(*q.shape[:3], self.values.shape[3])
        values = self._shared(self.values)
        for tile in tiles:
            heads = self._heads(tile)
            _, weights, peak, total, _, _ = self._softmax(tile, keep_capped=False)
            lse[tile.batch, heads, tile.rows] = total.log().add_(peak, alpha=1.0 / self.score_unit).squeeze(-1)
            norm = total.clamp_min_(1.0).reciprocal_()
            if self.dropout is not None:
                weights *= self.dropout.kept(tile.batch, heads, tile.rows, tile.keys)
                norm *= self.dropout.gain
            mixed = torch.bmm(self._matrices(weights), _key_part(values, tile))
            torch.mul(mixed.view(*norm.shape[:3], -1), norm, out=self._row_part(out, tile))
        if self.isolates:
            restore_non_finite(self.visibility, out, self.problem.v)
        return out, lse.masked_fill_(lse == -math.inf, math.inf)

    def backward(
        self, tiles: Iterable[Tile], out: Tensor, d_out: Tensor, needs_d_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        q, bias = self.problem.q, self.problem.bias
        d_q = q.new_zeros(q.shape)
        d_keys, d_values = (x.new_zeros(x.shape) for x in (self.keys, self.values))
        d_bias = bias.new_zeros(bias.shape, dtype=self.dtype) if bias is not None and needs_d_bias else None
        keys = self._shared(self.keys)
        for tile in tiles:
            spans = (tile.batch, self._heads(tile), tile.rows, tile.keys)
            # The row sums are made again: `lse` loses them to rounding when a whole row has a bias such as -1e9.
            queries, weights, _, total, capped, hidden = self._softmax(tile, keep_capped=True)
            d_mixed = self._copied(self._row_part(d_out, tile)).div_(total.clamp_min_(1.0))
            delta = (d_mixed * self._row_part(out, tile)).sum(dim=-1, keepdim=True)
            if self.dropout is not None:
                d_mixed *= self.dropout.gain
            d_mixed = self._matrices(d_mixed)
            d_scores = torch.bmm(d_mixed, _key_part(self.values, tile).mT).view_as(weights)
            if self.dropout is None:
                d_scores.sub_(delta).mul_(weights)
            else:
                kept = self.dropout.kept(*spans).to(self.dtype)
                d_scores.mul_(kept).sub_(delta).mul_(weights)
                weights *= kept
            if hidden is not None:
                d_scores.masked_fill_(hidden, 0.0)
            _key_part(d_values, tile).baddbmm_(self._matrices(weights).mT, self._shared(d_mixed))
            if d_bias is not None:
                part = broadcast_part(d_bias, *spans)
                part += d_scores.sum_to_size(part.shape)
            if capped is not None:
                capped = capped if hidden is None else capped.masked_fill_(hidden, 0.0)
                d_scores.addcmul_(capped.square_(), d_scores, value=-1.0)
            d_scores = self._matrices(d_scores)
            _key_part(d_keys, tile).baddbmm_(d_scores.mT, self._shared(queries), alpha=1.0 / self.unit)
            d_queries = torch.bmm(d_scores, _key_part(keys, tile)).view(*weights.shape[:3], -1)
            torch.mul(d_queries, self.problem.scale, out=self._row_part(d_q, tile))
        d_k, d_v = (
            torch.empty_like(x.transpose(1, 2), dtype=q.dtype, memory_format=torch.contiguous_format).copy_(
                x.transpose(1, 2)
            )
            for x in (d_keys, d_values)
        )
        if self.isolates:
            for result, operand in ((d_q, self.problem.k), (d_k, q), (d_v, d_out)):
                restore_non_finite(self.visibility, result, operand)
        return d_q, d_k, d_v, None if bias is None or d_bias is None else d_bias.to(bias.dtype)

    def _softmax(self, tile: Tile, keep_capped: bool) -> _Softmax:
        problem, heads, capped = self.problem, self._heads(tile), None
        queries = self._matrices(self._copied(self._row_part(problem.q, tile)).mul_(problem.scale * self.unit))
        scores = torch.bmm(queries, _key_part(self.keys, tile).mT)
        scores = scores.view(size(tile.batch), size(heads), size(tile.rows), size(tile.keys))
        if problem.softcap is not None:
            capped = scores.tanh_()
            scores = torch.mul(capped, problem.softcap * self.score_unit, out=None if keep_capped else capped)
        if problem.bias is not None:
            bias = broadcast_part(problem.bias, tile.batch, heads, tile.rows, tile.keys)
            if bias.dtype != self.dtype:  # Otherwise the lowest value lies far below the lowest peak.
                bias = lowest_as_minus_inf(bias).to(self.dtype)
            scores += bias
        for edge in self.visibility.edges(tile):
            scores.narrow(3, edge.start - tile.keys.start, size(edge)).add_(self.visibility.band(tile.rows, edge))
        hidden = ~self.visibility.own_keys(tile) if tile.masked and self.isolates else None
        if hidden is not None:
            scores.masked_fill_(hidden, -math.inf)
        elif tile.masked:
            scores += self.visibility.holes(tile)

        peak = scores.amax(dim=-1, keepdim=True).clamp_min_(torch.finfo(self.dtype).min / _LOG2_E)
        sinks = None if problem.sinks is None else problem.sinks[heads, None, None].to(self.dtype) * self.score_unit
        if sinks is not None:
            peak = torch.maximum(peak, sinks)
        if hidden is not None:  # A row's NaN stays at its own keys, and in its total.
            peak.masked_fill_(peak.isnan(), 0.0)
        weights = self._exp_(scores.sub_(peak))
        total = weights.sum(dim=-1, keepdim=True)
        if sinks is not None:
            total += self._exp_(sinks - peak)
        return _Softmax(queries, weights, peak, total, capped, hidden)

    def _exp_(self, differences: Tensor) -> Tensor:
        return (differences if self.problem.bias is None else differences.mul_(_LOG2_E)).exp2_()

    def _shared(self, x: Tensor) -> Tensor:
        """For a product that sums over the tokens of several sequences."""
        return finite_part(x) if self.isolates else x

    def _heads(self, tile: Tile) -> slice:
        return slice(tile.kv_heads.start * self.group, tile.kv_heads.stop * self.group)

    def _row_part(self, x: Tensor, tile: Tile) -> Tensor:
        return x[tile.batch, tile.rows, self._heads(tile)].transpose(1, 2)

    def _matrices(self, x: Tensor) -> Tensor:
        """The heads that share keys become rows of one matrix, so that no key is repeated."""
        return x.view(-1, self.group * x.shape[2], x.shape[3])

    def _copied(self, x: Tensor) -> Tensor:
        return x.to(self.dtype, memory_format=torch.contiguous_format, copy=True)

    def _heads_first(self, x: Tensor) -> Tensor:
        """[B, Hkv, Tk, D], copied only if its dtype or strides keep it from being a batch of matrices."""
        x = x.transpose(1, 2)
        batched = 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)
        return x if x.dtype == self.dtype and batched and x.stride(3) == 1 else self._copied(x)


def _key_part(x: Tensor, tile: Tile) -> Tensor:
    """Always a view: a tile spans either one batch row or every head."""
    return x[tile.batch, tile.kv_heads, tile.keys].view(-1, size(tile.keys), x.shape[3])
