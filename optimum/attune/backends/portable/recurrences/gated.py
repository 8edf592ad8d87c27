"""Gated linear attention, of which wkv6 is one pass and gsa two, as matrix products over chunks.

The state is `[D, E]`. A token decays its rows and adds `outer(key, value)`, and a query `[D]` reads it. Within a chunk,
every pair of tokens is split by the middle of one block of 2, 4, 8... tokens. Keys are decayed up to that middle and
queries from it, so each factor is the decay of a forward range: none exceeds 1, and no range is a difference of sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .chunks import Chunks


class Gradients(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decay: Tensor
    initial: Tensor
    own_keys: Tensor  # the part of `keys` that comes from each token's own query, before the bonus


def chunked(chunks: Chunks, x: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """`[B, T, heads * group, D]` as `[B, chunks, heads, size * group, D]`: a group's queries are rows of one token."""
    batch, _, _, dim = x.shape
    x = chunks.pad(x).reshape(batch, chunks.count, chunks.size, heads, -1).transpose(2, 3)
    return x.contiguous().to(dtype).view(batch, chunks.count, heads, -1, dim)


def unchunked(chunks: Chunks, x: Tensor) -> Tensor:
    batch, count, heads, _, dim = x.shape
    x = x.reshape(batch, count, heads, chunks.size, -1).transpose(2, 3)
    return chunks.unpad(x.reshape(batch, count * chunks.size, -1, dim))


class Decays:
    """The factors that take queries and keys from the edges of each block to those of a block twice as long."""

    def __init__(self, log_decay: Tensor) -> None:
        self.per_token = log_decay.exp()
        self.for_queries, self.for_keys = [], []  # by level, [blocks, 2, 1, D]
        totals = log_decay
        for _ in range(log_decay.shape[3].bit_length() - 1):
            early, late = totals.reshape(-1, 2, 1, log_decay.shape[4]).split(1, dim=1)
            self.for_queries.append(pad(early, (0, 0, 0, 0, 1, 0)).exp())
            self.for_keys.append(pad(late, (0, 0, 0, 0, 0, 1)).exp())
            totals = early + late
        self.log_per_chunk = totals.view(*log_decay.shape[:3], -1, 1)


class Memory:
    """The states that keys and values leave. Tensors are `chunked`.

    With a `bonus` `[H, 1, D]`, a query reads the state before its token, and its token weighted by the bonus. Without
    one it reads the state after its token.
    """

    def __init__(
        self, chunks: Chunks, decays: Decays, keys: Tensor, values: Tensor, initial: Tensor, bonus: Tensor | None = None
    ) -> None:
        self.chunks, self.decays, self.values, self.bonus = chunks, decays, values, bonus
        self.keys = _by_level(keys, decays.for_keys)
        self.own_keys = keys if bonus is None else keys * bonus
        self.states, _, self.final = chunks.scan(decays.log_per_chunk, self.keys[-1].mT @ values, initial)

    def read(self, queries: Tensor) -> Tensor:
        """`query @ state` for each token: `[..., D]` gives `[..., E]`."""
        levels = _by_level(self._from_token_start(queries), self.decays.for_queries)
        return self._scores(queries, levels) @ self.values + levels[-1] @ self.states

    def match(self, probes: Tensor) -> Tensor:
        """`state @ probe` for each token: `[..., E]` gives `[..., D]`."""
        own, crossing = _blocks(probes @ self.values.mT)
        matches = probes @ self.states.mT
        for level in reversed(range(len(crossing))):
            matches = self._queries_down(matches, level, crossing[level])
        return self._from_token_start(matches) + (own * self._by_token(self.own_keys)).view_as(matches)

    def gradients(self, queries: Tensor, probes: Tensor, d_final: Tensor) -> Gradients:
        """Of the sum of `query @ state @ probe`. Each term of a decay's gradient has that decay as a factor."""
        decays = self.decays
        levels = _by_level(self._from_token_start(queries), decays.for_queries)
        d_states, _, d_initial = self.chunks.scan_back(decays.log_per_chunk, levels[-1].mT @ probes, d_final)
        d_values = self._scores(queries, levels).mT @ probes + self.keys[-1] @ d_states
        d_queries, d_keys = probes @ self.states.mT, self.values @ d_states.mT
        d_log = (self.states * d_states).sum(dim=-1, keepdim=True) * decays.log_per_chunk.exp()

        own, crossing = _blocks(probes @ self.values.mT)
        for level in reversed(range(len(crossing))):
            factors = decays.for_keys[level]
            d_early = (_halves(d_queries, factors)[:, 1] * _halves(levels[level + 1], factors)[:, 1]).sum(dim=1)
            d_late = (_halves(d_keys, factors)[:, 0] * _halves(self.keys[level + 1], factors)[:, 0]).sum(dim=1)
            d_log = torch.stack([d_early, d_late], dim=1) + d_log.view(factors.shape[0], 1, -1)
            d_queries = self._queries_down(d_queries, level, crossing[level])
            d_keys = _halves(d_keys, factors) * factors
            d_keys[:, 0] += crossing[level].mT @ _halves(levels[level], factors)[:, 1]

        keys = self.keys[0]
        d_log, d_keys = d_log.view_as(keys), d_keys.view_as(keys)
        d_own = (own * self._by_token(queries)).sum(dim=1).view_as(keys)
        if self.bonus is None:
            d_log, d_keys = d_log + self._by_token(d_queries * levels[0]).sum(dim=1).view_as(keys), d_keys + d_own
        else:
            d_keys = d_keys + d_own * self.bonus
        d_queries = self._from_token_start(d_queries) + (own * self._by_token(self.own_keys)).view_as(queries)
        return Gradients(d_queries, d_keys, d_values, d_log, d_initial, d_own)

    def _by_token(self, x: Tensor) -> Tensor:
        return x.view(self.values.shape[:4].numel(), -1, x.shape[-1])

    def _from_token_start(self, queries: Tensor) -> Tensor:
        if self.bonus is not None:
            return queries
        return (self._by_token(queries) * self._by_token(self.decays.per_token)).view_as(queries)

    def _scores(self, queries: Tensor, levels: list[Tensor]) -> Tensor:
        """The weight of each of a chunk's values for each of its queries."""
        scores = (self._by_token(queries) * self._by_token(self.own_keys)).sum(dim=-1, keepdim=True)
        for level, factors in enumerate(self.decays.for_keys):
            crossing = _halves(levels[level], factors)[:, 1] @ _halves(self.keys[level], factors)[:, 0].mT
            early, late = _halves(scores, factors).unbind(dim=1)
            scores = torch.cat([pad(early, (0, early.shape[2])), torch.cat([crossing, late], dim=2)], dim=1)
        return scores.view(*queries.shape[:4], -1)

    def _queries_down(self, d_queries: Tensor, level: int, crossing: Tensor) -> Tensor:
        """The gradient of a level's queries, from that of the level above and that of its scores."""
        factors = self.decays.for_queries[level]
        lower = _halves(d_queries, factors) * factors
        lower[:, 1] += crossing @ _halves(self.keys[level], factors)[:, 0]
        return lower.view_as(d_queries)


def _halves(x: Tensor, factors: Tensor) -> Tensor:
    return x.view(factors.shape[0], 2, -1, x.shape[-1])


def _by_level(x: Tensor, all_factors: list[Tensor]) -> list[Tensor]:
    levels = [x]
    for factors in all_factors:
        levels.append((_halves(levels[-1], factors) * factors).view_as(x))
    return levels


def _blocks(pairs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Take a chunk's pairs apart as `_scores` joins them: each token with itself, and the blocks of each level."""
    pairs, crossing = pairs.flatten(0, 2), []
    while pairs.shape[2] > 1:
        rows, columns = pairs.shape[1] // 2, pairs.shape[2] // 2
        crossing.append(pairs[:, rows:, :columns])
        pairs = torch.stack([pairs[:, :rows, :columns], pairs[:, rows:, columns:]], dim=1).flatten(0, 1)
    return pairs, crossing[::-1]
