"""The ratio of two benchmarks' typical times, with an interval that allows for drift.

Neighbouring timings are not independent, so single samples never count as evidence. They are cut into a few long
batches, each batch gives one outlier-resistant logarithm, and Student's t is applied to those.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from .results import Benchmark

BATCHES = 8
MIN_ROUNDS = 3
_IQR_IN_SIGMAS = 1.349


@dataclass(frozen=True)
class Ratio:
    """Head's time over base's. With too few rounds the interval runs from 0 to infinity."""

    estimate: float
    low: float
    high: float
    paired: bool


@dataclass(frozen=True)
class _Level:
    """An estimate of a logarithm."""

    value: float
    variance: float
    degrees: int


def time_ratio(base: Benchmark, head: Benchmark, confidence: float) -> Ratio:
    paired = base.interleaving is not None and base.interleaving == head.interleaving
    paired = paired and len(base.samples) == len(head.samples) > 0
    if min(base.rounds, head.rounds) < MIN_ROUNDS:
        return Ratio(head.median / base.median, 0.0, math.inf, paired)
    if paired:
        # Drift cancels within a round. What one process has for its whole life does not, so it is one batch.
        level = _mean(_batch_levels(_logs(head) - _logs(base), head.batches))
    else:
        level = _difference(_level_of_run(head), _level_of_run(base))
    if level.degrees < 1:
        return Ratio(math.exp(level.value), 0.0, math.inf, paired)
    margin = min(t_quantile(confidence, level.degrees) * math.sqrt(level.variance), 100.0)
    return Ratio(math.exp(level.value), math.exp(level.value - margin), math.exp(level.value + margin), paired)


def _logs(benchmark: Benchmark) -> np.ndarray:
    return np.log(np.maximum(benchmark.samples, benchmark.median * 1e-3))  # A coarse clock can read zero.


def _batch_levels(logs: np.ndarray, batches: int | None = None) -> np.ndarray:
    """The mean of the middle half of each batch, cut along the first axis."""
    levels = []
    for batch in np.array_split(logs, batches or min(BATCHES, len(logs))):
        cut = (len(batch) + 1) // 4
        levels.append(np.sort(batch, axis=0)[cut : len(batch) - cut].mean(axis=0))
    return np.array(levels)


def _mean(levels: np.ndarray) -> _Level:
    variance = levels.var(ddof=1) / len(levels) if len(levels) > 1 else math.inf
    return _Level(float(levels.mean()), float(variance), len(levels) - 1)


def _level_of_run(benchmark: Benchmark) -> _Level:
    if not benchmark.samples:
        # A summary cannot tell drift from noise, so its rounds count as no more than a few batches.
        count = min(BATCHES, benchmark.rounds)
        sigma = (benchmark.q3 - benchmark.q1) / benchmark.median / _IQR_IN_SIGMAS
        return _Level(math.log(benchmark.median), sigma**2 / count, count - 1)
    logs = _logs(benchmark)
    levels = _batch_levels(logs)
    level = _mean(levels)
    # Batches that differ more than shuffled ones show drift. Chance rarely doubles the variance, so that passes.
    shuffles = np.random.default_rng(0).permuted(np.tile(logs[:, None], 8), axis=0)
    by_chance = _batch_levels(shuffles).var(axis=0, ddof=1).mean()
    drift = max(float(levels.var(ddof=1) - 2 * by_chance), _slow_trend(levels), 0.0)
    # More samples do not average drift away, and a run shows only part of its range: more may lie between two runs.
    return _Level(level.value, level.variance + 2 * drift, level.degrees)


def _slow_trend(levels: np.ndarray) -> float:
    """The variance that neighbouring batches share. This sees drift even where each batch is a single sample."""
    return float(levels.var(ddof=1) - np.mean(np.diff(levels) ** 2))


def _difference(first: _Level, second: _Level) -> _Level:
    """Welch's."""
    variance = first.variance + second.variance
    if variance < 1e-30:
        return _Level(first.value - second.value, 0.0, first.degrees + second.degrees)
    degrees = 1 / sum((level.variance / variance) ** 2 / level.degrees for level in (first, second))
    return _Level(first.value - second.value, variance, int(degrees + 1e-9))


@functools.cache
def t_quantile(confidence: float, degrees: int) -> float:
    """The t for which Student's distribution has `confidence` between -t and t."""
    # With t = sqrt(degrees) * tan(angle), the density of the angle is proportional to cos(angle) ** (degrees - 1).
    angles = np.linspace(0.0, math.pi / 2, 2**15)
    density = np.cos(angles) ** (degrees - 1)
    area = np.concatenate([[0.0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(confidence, area / area[-1], angles))
