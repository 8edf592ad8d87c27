"""How much a benchmark's typical time changed, with a variance that allows for drift.

Neighbouring timings are not independent, so single samples never count as evidence. They are cut into a few long
batches, each batch gives one outlier-resistant logarithm, and Student's t is applied to those.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit  # scipy.stats takes a second longer to import.

from .results import Benchmark

BATCHES = 8
MIN_ROUNDS = 3
IQR_IN_SIGMAS = 2 * statistics.NormalDist().inv_cdf(0.75)
Samples = tuple[float, ...]


@dataclass(frozen=True)
class Ratio:
    """Head's figure over base's. With too few rounds the interval runs from 0 to infinity."""

    estimate: float
    low: float
    high: float
    paired: bool


class Level(NamedTuple):
    """An estimate of a logarithm. Its variance is infinite where too few rounds were timed."""

    value: float
    variance: float = math.inf
    degrees: int = 0

    def margin(self, confidence: float) -> float:
        """Half the width of the two-sided interval."""
        return t_quantile(confidence, self.degrees) * math.sqrt(self.variance) if self.degrees else math.inf

    def minus(self, other: "Level") -> "Level":
        """With Welch's degrees of freedom."""
        value, variance = self.value - other.value, self.variance + other.variance
        if math.isinf(variance):
            return Level(value)
        if variance < 1e-30:
            return Level(value, 0.0, self.degrees + other.degrees)
        degrees = 1 / sum((level.variance / variance) ** 2 / level.degrees for level in (self, other))
        return Level(value, variance, int(degrees + 1e-9))


@functools.cache
def t_quantile(confidence: float, degrees: int) -> float:
    """The t for which Student's distribution has `confidence` between -t and t."""
    return float(stdtrit(degrees, (1 + confidence) / 2))


def ratio_of(value: float, margin: float, paired: bool = False) -> Ratio:
    if margin > 100:
        return Ratio(math.exp(value), 0.0, math.inf, paired)
    return Ratio(math.exp(value), math.exp(value - margin), math.exp(value + margin), paired)


def are_paired(first: Benchmark, second: Benchmark) -> bool:
    """Whether sample i of both comes from the same round."""
    same_rounds = first.interleaving is not None and first.interleaving == second.interleaving
    return same_rounds and len(first.samples) == len(second.samples) > 0


def time_ratio(base: Benchmark, head: Benchmark, confidence: float) -> Ratio:
    change = time_change(base, head)
    return ratio_of(change.value, change.margin(confidence), are_paired(base, head))


def time_change(base: Benchmark, head: Benchmark) -> Level:
    if min(base.rounds, head.rounds) < MIN_ROUNDS:
        return Level(math.log(head.median / base.median))
    if are_paired(base, head):
        # Drift cancels within a round. What one process has for its whole life does not, so it is one batch.
        return _mean(_batch_levels(_log_ratios(head.samples, base.samples), head.batches))
    return _level_of(head).minus(_level_of(base))


def relative_change(own: tuple[Benchmark, Benchmark], reference: tuple[Benchmark, Benchmark]) -> Level:
    """The change of one benchmark's time over another's. Each is given as its base and its head."""
    sides = list(zip(own, reference, strict=True))
    if are_paired(*own) or not all(are_paired(*side) and side[0].rounds >= MIN_ROUNDS for side in sides):
        return time_change(*own).minus(time_change(*reference))
    base, head = (_relative_level(first.samples, second.samples) for first, second in sides)
    return head.minus(base)


def _logs(samples: Samples) -> list[float]:
    least = statistics.median(samples) * 1e-3  # A coarse clock can read zero.
    return [math.log(sample if sample > least else least) for sample in samples]


def _log_ratios(samples: Samples, others: Samples) -> list[float]:
    return [own - other for own, other in zip(_logs(samples), _logs(others), strict=True)]


# A history asks for each run's level several times.
@functools.lru_cache(maxsize=2**16)
def _own_level(samples: Samples) -> Level:
    return _level_of_logs(_uninterrupted(_logs(samples)))


@functools.lru_cache(maxsize=2**13)
def _relative_level(samples: Samples, others: Samples) -> Level:
    return _level_of_logs(_log_ratios(samples, others))


def _batch_levels(logs: Sequence[float], batches: int | None = None) -> list[float]:
    """The mean of the middle half of each batch."""
    count = batches or min(BATCHES, len(logs))
    size, longer = divmod(len(logs), count)
    levels = []
    for start, end in itertools.pairwise(size * i + min(i, longer) for i in range(count + 1)):
        cut = (end - start + 1) // 4
        middle = sorted(logs[start:end])[cut : end - start - cut]
        levels.append(sum(middle) / len(middle))
    return levels


def _variance(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)  # statistics.variance is exact, and thirty times slower.
    return sum([(value - mean) ** 2 for value in values]) / (len(values) - 1)


def _mean(levels: list[float]) -> Level:
    if len(levels) == 1:
        return Level(levels[0])
    return Level(statistics.fmean(levels), _variance(levels) / len(levels), len(levels) - 1)


def _level_of(benchmark: Benchmark) -> Level:
    if benchmark.samples:
        return _own_level(benchmark.samples)
    # A summary cannot tell drift from noise, so its rounds count as no more than a few batches.
    count = min(BATCHES, benchmark.rounds)
    sigma = (benchmark.q3 - benchmark.q1) / benchmark.median / IQR_IN_SIGMAS
    return Level(math.log(benchmark.median), sigma**2 / count, count - 1)


def _uninterrupted(logs: list[float]) -> list[float]:
    """Batches of under three samples trim nothing. So a round past Tukey's fence and 1.5 medians is left out."""
    if not 5 <= len(logs) < 3 * BATCHES:
        return logs
    q1, median, q3 = statistics.quantiles(logs, method="inclusive")
    fence = max(q3 + 1.5 * (q3 - q1), median + math.log(1.5))
    return [value for value in logs if value <= fence]


def _level_of_logs(logs: list[float]) -> Level:
    levels = _batch_levels(logs)
    level, spread = _mean(levels), _variance(levels)
    # Batches that differ more than chance has them show drift. Chance rarely doubles the variance, so that passes.
    beyond_chance = spread - 2 * _variance_by_chance(logs, len(logs) // len(levels))
    # What neighbouring batches share is drift too. This sees it even where each batch is a single sample.
    slow_trend = spread - statistics.fmean([(b - a) ** 2 for a, b in itertools.pairwise(levels)])
    # More samples do not average drift away, and a run shows only part of its range: more may lie between two runs.
    return level._replace(variance=level.variance + 2 * max(beyond_chance, slow_trend, 0.0))


def _variance_by_chance(logs: Sequence[float], batch_size: int) -> float:
    """Of a batch's level, were the samples independent: a trimmed mean's, from the winsorised samples (Yuen)."""
    share = (batch_size + 1) // 4 / batch_size
    ordered, cut = sorted(logs), int(share * len(logs))
    winsorised = [ordered[cut]] * cut + ordered[cut : len(logs) - cut] + [ordered[-1 - cut]] * cut
    return _variance(winsorised) / (1 - 2 * share) ** 2 / batch_size
