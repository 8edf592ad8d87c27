"""Our speed against the best peer of the same run."""

import statistics
from collections.abc import Iterable

from ..intervals import are_paired
from ..results import PEER, Benchmark


def best_peer(case: Iterable[Benchmark]) -> Benchmark | None:
    return min((one for one in case if one.role == PEER), key=lambda one: one.median, default=None)


def speed_against(benchmark: Benchmark, other: Benchmark) -> float:
    """Above 1 when `benchmark` is the faster. Drift cancels in the rounds of two that took turns."""
    if are_paired(benchmark, other) and all(benchmark.samples) and all(other.samples):
        return statistics.median(others / own for own, others in zip(benchmark.samples, other.samples, strict=True))
    return other.median / benchmark.median
