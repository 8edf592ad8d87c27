"""Rectangles of the score matrix: which keys their rows can reach, and the masks that they still need."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.attention import AttentionProblem


class Tile(NamedTuple):
    """Some queries, with a range that holds every key they see. A softmax therefore never spans two tiles."""

    batch: slice
    rows: slice
    keys: slice
    masked: bool  # Whether the key mask or the sequence boundaries hide anything inside.
    kv_heads: slice


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def size(span: slice) -> int:
    return span.stop - span.start


def steps(span: slice, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step))


def reach(q_len: int, k_len: int, causal: bool, window: int | None) -> tuple[int, int]:
    """Query i reaches the keys from i + first to i + last, both included."""
    distance = q_len + k_len if window is None else window - 1
    return k_len - q_len - distance, k_len - q_len + (0 if causal else distance)


def whole(problem: AttentionProblem) -> Tile:
    batch, k_len, kv_heads, _ = problem.k.shape
    masked = problem.key_mask is not None or problem.cu_seqlens is not None
    return Tile(slice(0, batch), slice(0, problem.q.shape[1]), slice(0, k_len), masked, slice(0, kv_heads))


class Visibility:
    """Which keys each query of a problem sees."""

    def __init__(self, problem: AttentionProblem) -> None:
        self.problem = problem
        self.dtype = compute_dtype(problem.q.dtype)
        self.first, self.last = reach(problem.q.shape[1], problem.k.shape[1], problem.causal, problem.window)
        self._bands: dict[tuple[int, int, int, int], Tensor] = {}

    def trimmed(self, tile: Tile) -> Tile | None:
        """The tile without the rows and keys that reach nothing in it, or None if that leaves nothing."""
        rows = slice(
            max(tile.rows.start, tile.keys.start - self.last), min(tile.rows.stop, tile.keys.stop - self.first)
        )
        keys = slice(max(tile.keys.start, rows.start + self.first), min(tile.keys.stop, rows.stop + self.last))
        return Tile(tile.batch, rows, keys, tile.masked, tile.kv_heads) if size(rows) > 0 < size(keys) else None

    def strips(self, tile: Tile, height: int) -> Iterator[Tile]:
        """The tile as trimmed strips of at most `height` rows."""
        strips = (self.trimmed(tile._replace(rows=rows)) for rows in steps(tile.rows, height))
        return (strip for strip in strips if strip is not None)

    def edges(self, tile: Tile) -> list[slice]:
        """The ranges of keys that some row of the tile does not reach."""
        start, stop = tile.keys.start, tile.keys.stop
        shared = slice(max(start, tile.rows.stop - 1 + self.first), min(stop, tile.rows.start + self.last + 1))
        if size(shared) == stop - start:
            return []
        if size(shared) < size(tile.rows):
            return [tile.keys]
        return [edge for edge in (slice(start, shared.start), slice(shared.stop, stop)) if size(edge)]

    def band(self, rows: slice, keys: slice) -> Tensor:
        """[rows, keys]: 0 where a row reaches a key, else -inf."""
        height, width, shift = size(rows), size(keys), rows.start - keys.start
        first, last = max(self.first + shift, -height), min(self.last + shift, width)
        key = height, width, first, last
        if key not in self._bands:
            if len(self._bands) > 3:  # Neighbouring strips share their edges; keeping all would be quadratic.
                self._bands.clear()
            self._bands[key] = band_mask(*key, self.dtype, self.problem.q.device)
        return self._bands[key]

    def holes(self, tile: Tile) -> Tensor:
        """For a masked tile, [batch, 1, rows or 1, keys]: -inf at padding and at other sequences' keys, else 0."""
        return additive(self.own_keys(tile), self.dtype)

    def own_keys(self, tile: Tile) -> Tensor:
        """True where `holes` is 0."""
        key_mask = self.problem.key_mask
        if self.problem.cu_seqlens is None:
            assert key_mask is not None
            return key_mask[tile.batch, None, None, tile.keys]
        visible = self.sequence[None, None, tile.rows, None] == self.sequence[tile.keys]
        if key_mask is not None:
            visible &= key_mask[0, tile.keys]
        return visible

    @functools.cached_property
    def sequence(self) -> Tensor:
        """For each packed token, its sequence counted from 1. It is at most N + 1 whatever the boundaries hold."""
        bounds = self.problem.cu_seqlens
        assert bounds is not None
        positions = torch.arange(self.problem.q.shape[1], dtype=bounds.dtype, device=bounds.device)
        return torch.searchsorted(bounds.contiguous(), positions, right=True, out_int32=True)


def band_mask(height: int, width: int, first: int, last: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """0 from diagonal `first` to diagonal `last`, else -inf."""
    hidden = torch.full((height, width), -math.inf, dtype=dtype, device=device)
    return hidden.triu_(last + 1) if first <= 1 - height else hidden.triu(last + 1).add_(hidden.tril_(first - 1))


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible` holds, else -inf. Adding a mask to scores is far faster than filling them by one."""
    return torch.full(visible.shape, -math.inf, dtype=dtype, device=visible.device).masked_fill_(visible, 0.0)


def broadcast_part(bias: Tensor, *spans: slice) -> Tensor:
    """The part of a bias, or of its gradient, that broadcasts to the given spans of the scores."""
    return bias[tuple(slice(None) if length == 1 else span for length, span in zip(bias.shape, spans, strict=True))]


def lowest_as_minus_inf(bias: Tensor) -> Tensor:
    return torch.threshold(bias, torch.finfo(bias.dtype).min, -math.inf)
