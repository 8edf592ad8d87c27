"""`portable`'s gated linear attention, with all the levels of a chunk in one matrix product.

A level is a block size. The middle of one block splits each pair of tokens, and each token's factor at a level is its
decay to or from that middle. Which tokens' log decays add up to a factor is a constant matrix of zeros and ones, so the
factors are one product, and so is their gradient. It takes more memory and arithmetic, in far fewer operations.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ..portable.recurrences.chunks import Chunks
from ..portable.recurrences.gated import Gradients

# Its exponential is exactly 0 even in float64, so no result changes. A zero of the matrix times -inf would be NaN.
_FORGETS_ALL = -1e4


@functools.cache
def _tables(size: int) -> np.ndarray:
    """`[2 * levels + 2, size, size]`: each level's pairs, each level's ranges, and the ranges to the chunk's edges."""
    token, other = np.ogrid[:size, :size]
    halves = 1 << np.arange(max(size.bit_length() - 1, 1))[:, None, None]
    is_late, same_half = token // halves % 2 == 1, token // halves == other // halves
    pairs = is_late & (other // halves == token // halves - 1)
    ranges = same_half & np.where(is_late, other < token, other > token)
    return np.concatenate([pairs, ranges, [other < token, other > token]]).astype(np.float32)


class Decays:
    """Here and in `Memory`, the batch, the chunks and the heads share one axis: a Gaudi takes at most five."""

    def __init__(self, log_decay: Tensor) -> None:
        size, dim = log_decay.shape[3:]
        tables = torch.from_numpy(_tables(size)).to(log_decay.device, log_decay.dtype)
        self.pairs, ranges, edges = tables.split([len(tables) // 2 - 1] * 2 + [2])
        self.ranges, self.edges = ranges.flatten(0, 1), edges
        self.log_per_chunk = log_decay.sum(dim=3)[..., None]
        finite = log_decay.flatten(0, 2).clamp(min=_FORGETS_ALL)
        self.by_level = (self.ranges @ finite).exp().view(len(finite), -1, size, dim)
        self.per_token, self.from_start, self.to_end = finite.exp(), *((it @ finite).exp() for it in edges)


class Memory:
    """As `portable`'s. Inside, queries are `[X, size, group, D]`."""

    def __init__(
        self, chunks: Chunks, decays: Decays, keys: Tensor, values: Tensor, initial: Tensor, bonus: Tensor | None = None
    ) -> None:
        self.chunks, self.decays, self.bonus, self.outer = chunks, decays, bonus, keys.shape[:3]
        self.own_keys = (keys if bonus is None else keys * bonus).flatten(0, 2)[:, :, None]
        keys, self.values = keys.flatten(0, 2), values.flatten(0, 2)
        self.level_keys, self.end_keys = keys[:, None] * decays.by_level, keys * decays.to_end
        states, _, self.final = chunks.scan(decays.log_per_chunk, self._apart(self.end_keys.mT @ self.values), initial)
        self.states = states.flatten(0, 2)

    def read(self, queries: Tensor) -> Tensor:
        queries = self._by_token(queries)
        by_level, from_start = self._decayed(queries)
        return self._apart(self._scores(queries, by_level) @ self.values + from_start @ self.states)

    def match(self, probes: Tensor) -> Tensor:
        probes = probes.flatten(0, 2)
        own, crossing = self._split(probes @ self.values.mT)
        matches = self._gathered(crossing @ self.level_keys, probes @ self.states.mT)
        return self._apart((self._from_token_start(matches) + own * self.own_keys).flatten(1, 2))

    def gradients(self, queries: Tensor, probes: Tensor, d_final: Tensor) -> Gradients:
        decays, queries, probes = self.decays, self._by_token(queries), probes.flatten(0, 2)
        by_level, from_start = self._decayed(queries)
        increments = self._apart(from_start.mT @ probes)
        d_states, _, d_initial = self.chunks.scan_back(decays.log_per_chunk, increments, d_final)
        d_states = d_states.flatten(0, 2)
        d_values = self._scores(queries, by_level).mT @ probes + self.end_keys @ d_states

        own, crossing = self._split(probes @ self.values.mT)
        d_by_level, d_from_start = crossing @ self.level_keys, probes @ self.states.mT
        d_level_keys, d_end_keys = crossing.mT @ by_level, self.values @ d_states.mT
        d_queries, d_own = self._gathered(d_by_level, d_from_start), (own * queries).sum(dim=2)
        d_keys = (d_level_keys * decays.by_level).sum(dim=1) + d_end_keys * decays.to_end

        # Each term has the decays of its range as factors, so a gate at -inf gets exactly no gradient.
        d_ranges = self._over_group(d_by_level * by_level) + d_level_keys * self.level_keys
        d_log = decays.ranges.T @ d_ranges.flatten(1, 2)
        d_log = d_log + decays.edges[0].T @ self._over_group(d_from_start * from_start)
        d_log = d_log + decays.edges[1].T @ (d_end_keys * self.end_keys)
        d_log = d_log + (self.states * d_states).sum(dim=2)[:, None] * decays.log_per_chunk.flatten(0, 2).mT.exp()
        d_queries, d_keys, d_own = self._from_token_start(d_queries), self._apart(d_keys), self._apart(d_own)
        if self.bonus is None:
            d_log = d_log + (d_queries * queries).sum(dim=2)
        d_keys = d_keys + (d_own if self.bonus is None else d_own * self.bonus)
        d_queries = self._apart((d_queries + own * self.own_keys).flatten(1, 2))
        return Gradients(d_queries, d_keys, self._apart(d_values), self._apart(d_log), d_initial, d_own)

    def _apart(self, x: Tensor) -> Tensor:
        return x.unflatten(0, self.outer)

    def _by_token(self, x: Tensor) -> Tensor:
        return x.flatten(0, 2).unflatten(1, (self.chunks.size, -1))

    def _over_group(self, x: Tensor) -> Tensor:
        return x if x.shape[-2] == self.chunks.size else x.unflatten(-2, (self.chunks.size, -1)).sum(dim=-2)

    def _from_token_start(self, queries: Tensor) -> Tensor:
        return queries if self.bonus is not None else queries * self.decays.per_token[:, :, None]

    def _decayed(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """As rows: from each level's middle, and from the chunk's start."""
        queries = self._from_token_start(queries)
        by_level = queries[:, None] * self.decays.by_level[:, :, :, None]
        return by_level.flatten(2, 3), (queries * self.decays.from_start[:, :, None]).flatten(1, 2)

    def _gathered(self, by_level: Tensor, from_start: Tensor) -> Tensor:
        """The transpose of `_decayed`, but for the token's own decay."""
        by_level, from_start = (x.unflatten(-2, (self.chunks.size, -1)) for x in (by_level, from_start))
        decays = self.decays
        return (by_level * decays.by_level[:, :, :, None]).sum(dim=1) + from_start * decays.from_start[:, :, None]

    def _scores(self, queries: Tensor, by_level: Tensor) -> Tensor:
        """The weight of each of a chunk's values for each of its queries."""
        products = (by_level @ self.level_keys.mT).unflatten(2, queries.shape[1:3])
        own = (queries * self.own_keys).sum(dim=3, keepdim=True)
        scores = (products * self.decays.pairs[:, :, None]).sum(dim=1)
        return torch.addcmul(scores, own, self._diagonal()).flatten(1, 2)

    def _split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each token with itself, and the pairs of each level."""
        scores = scores.unflatten(1, (self.chunks.size, -1))
        own = (scores * self._diagonal()).sum(dim=3, keepdim=True)
        return own, (scores[:, None] * self.decays.pairs[:, :, None]).flatten(2, 3)

    def _diagonal(self) -> Tensor:
        return (1 - self.decays.edges.sum(dim=0))[:, None]
