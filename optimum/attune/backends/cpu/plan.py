"""Reads the masks, which costs a CPU nothing, and covers with tiles only the scores that matter."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..kernels.attention import AttentionProblem
from ..portable.tiles import Tile, Visibility, size, steps, whole

# Work is counted in scores times the head size. Launching a tile takes about as long as this much of it.
TILE_OVERHEAD = 2**21
# Below this much, looking for something to skip costs more than it can save.
SMALL_WORK = 16 * TILE_OVERHEAD
# Loading a key takes about as long as scoring it against this many queries, which is what decoding pays for.
KEY_LOAD = 8
# The fused kernel takes the keys that do not fill a vector of this many one by one, at ten times the cost.
VECTOR = 16
# For tiles computed step by step: the scores per thread that stay in cache between steps, and the rows they span.
CACHED_SCORES = 2**19
STRIP_ROWS = 128
# Bytes that are viewed as bool may spell True as any value but 0.
_ZERO_OR_ONE = bytes([0] + [1] * 255)


def regions(visibility: Visibility, d_out: Tensor | None = None) -> list[Tile]:
    """One tile per sequence, without its padding. Neighbours share a tile where that is cheaper than launching two.

    With `d_out`, padded queries are left out too if their gradient is zero, as a loss on real tokens makes it.
    """
    problem = visibility.problem
    sequences = filter(None, map(visibility.trimmed, _sequences(problem, d_out)))
    tiles: list[Tile] = []
    for tile in sequences:
        if tiles:
            joined = _joined(tiles[-1], tile)
            if _time(problem, joined) <= _time(problem, tiles[-1]) + _time(problem, tile):
                tiles[-1] = joined
                continue
        tiles.append(tile)
    return tiles


def cache_sized(visibility: Visibility, tiles: Iterable[Tile]) -> Iterator[Tile]:
    """Cut tiles along rows, then the batch, then heads, until their scores fit the cache."""
    group = visibility.problem.q.shape[2] // visibility.problem.k.shape[2]
    budget = CACHED_SCORES * torch.get_num_threads()
    for tile in tiles:
        for strip in visibility.strips(tile, STRIP_ROWS if group == 1 else STRIP_ROWS // 2):
            kv_heads = max(1, budget // (group * size(strip.rows) * size(strip.keys)))
            batches = steps(strip.batch, max(1, kv_heads // size(strip.kv_heads)))
            for batch, heads in itertools.product(batches, steps(strip.kv_heads, kv_heads)):
                yield strip._replace(batch=batch, kv_heads=heads)


def _sequences(problem: AttentionProblem, d_out: Tensor | None) -> Iterator[Tile]:
    everything = whole(problem)
    if not everything.masked:
        yield everything
        return
    batch, k_len = problem.k.shape[:2]
    if problem.cu_seqlens is None:
        spans = [(row, everything.rows, everything.keys) for row in range(batch)]
    else:
        bounds = [min(max(bound, 0), k_len) for bound in problem.cu_seqlens.tolist()]
        spans = [(0, span, span) for span in itertools.starmap(slice, itertools.pairwise(bounds)) if size(span) > 0]
    real = None if problem.key_mask is None else problem.key_mask.numpy().tobytes().translate(_ZERO_OR_ONE)
    for row, rows, keys in spans:
        holes = False
        if real is not None:
            base = row * k_len
            first = real.find(1, base + keys.start, base + keys.stop)
            if first < 0:
                continue
            stop = real.rfind(1, first, base + keys.stop) + 1
            holes = real.find(0, first, stop) >= 0
            keys = slice(first - base, stop - base)
            if problem.cu_seqlens is None and keys.start >= (short := -size(keys) % VECTOR) > k_len - keys.stop:
                keys, holes = slice(keys.start - short, keys.stop), True  # Only left padding can fill the vector.
            if d_out is not None and d_out.shape[1] == k_len:
                padding = (d_out[row, rows.start : keys.start], d_out[row, keys.stop : rows.stop])
                rows = keys if all(map(_is_zero, padding)) else rows
        yield Tile(slice(row, row + 1), rows, keys, holes, everything.kv_heads)


def _is_zero(x: Tensor) -> bool:
    # The first token usually settles it, and aminmax is many times faster than any.
    return x.shape[0] == 0 or not (x[0].any() or any(torch.aminmax(x)))


def _joined(a: Tile, b: Tile) -> Tile:
    batch, rows, keys = (slice(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a[:3], b[:3], strict=True))
    alike = a.keys == b.keys and a.batch.stop == b.batch.start
    return Tile(batch, rows, keys, a.masked or b.masked or not alike, a.kv_heads)


def _time(problem: AttentionProblem, tile: Tile) -> float:
    """An estimate. Threads share out the key heads, so a tile with few of them leaves some threads idle."""
    _, _, heads, head_dim = problem.q.shape
    threads = torch.get_num_threads()
    rounds = math.ceil(size(tile.batch) * size(tile.kv_heads) / threads)
    rows = size(tile.rows) * heads // size(tile.kv_heads) + KEY_LOAD
    return TILE_OVERHEAD + rounds * rows * size(tile.keys) * head_dim
