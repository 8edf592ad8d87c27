"""Finds the runs at which a benchmark became slower.

Recorded runs are hours or weeks apart, and a machine's speed drifts by more than the threshold. So a benchmark that was
interleaved with a yardstick (its best peer, or a study's first row) is judged by its time relative to that, and a step
must stand out from the history's other steps.
"""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from ..compare import CONFIDENCE, SLOWER, THRESHOLD, judge
from ..intervals import Ratio
from ..results import OTHER, OURS, PEER, Benchmark

STEPS_THAT_SHOW_DRIFT = 8
WINDOW = 7  # The runs on either side of a step that show whether it lasted.
_FLOOR = math.log1p(THRESHOLD)
_NORMAL = statistics.NormalDist()


class Point(NamedTuple):
    """A benchmark in one run, with all that ran on its case there by name."""

    run: int
    benchmark: Benchmark
    case: dict[str, Benchmark]


class Regression(NamedTuple):
    base: int
    run: int
    ratio: Ratio
    yardstick: str | None


def best_peer(case: dict[str, Benchmark]) -> Benchmark | None:
    return min((one for one in case.values() if one.role == PEER), key=lambda one: one.median, default=None)


def _per_round(benchmark: Benchmark, other: Benchmark | None) -> list[float] | None:
    """Its time over the other's in each round; None unless they ran interleaved."""
    if other is None or benchmark.interleaving is None or benchmark.interleaving != other.interleaving:
        return None
    if len(benchmark.samples) != len(other.samples) or not (all(benchmark.samples) and all(other.samples)):
        return None
    return [own / others for own, others in zip(benchmark.samples, other.samples, strict=True)] or None


def speed_against(benchmark: Benchmark, other: Benchmark) -> float:
    """Above 1 when `benchmark` is the faster."""
    ratios = _per_round(other, benchmark)
    return statistics.median(ratios) if ratios else other.median / benchmark.median


class _Step(NamedTuple):
    base: Point
    head: Point
    size: float  # The logarithm of head over base.
    yardstick: Benchmark | None


def _relative_samples(points: tuple[Point, Point], yardstick: Benchmark) -> list[list[float]]:
    return [ratios for point in points if (ratios := _per_round(point.benchmark, point.case.get(yardstick.name)))]


def _step(base: Point, head: Point) -> _Step:
    is_study = base.benchmark.role == OTHER and len(base.case) > 1
    yardstick = next(iter(base.case.values())) if is_study else best_peer(base.case)
    relative = _relative_samples((base, head), yardstick) if yardstick else []
    if len(relative) == 2:
        before, after = map(statistics.median, relative)
        return _Step(base, head, math.log(after / before), yardstick)
    return _Step(base, head, math.log(head.benchmark.median / base.benchmark.median), None)


def _standing_out(steps: list[_Step], among: int) -> Iterator[_Step]:
    """The steps past the threshold that this history's run-to-run noise does not explain, alone or by lasting."""
    sizes = [step.size for step in steps]
    levels = list(itertools.accumulate(sizes, initial=0.0))
    run_sigma = statistics.median(map(abs, sizes)) / _NORMAL.inv_cdf(0.75) / math.sqrt(2)
    noise = run_sigma * _NORMAL.inv_cdf(1 - (1 - CONFIDENCE) / (among * len(steps)))
    for position, step in enumerate(steps):
        if step.size > max(_FLOOR, noise * math.sqrt(2)):
            yield step
        elif step.size > _FLOOR and step.size == max(sizes[max(position - WINDOW + 1, 0) : position + WINDOW]):
            before, after = (
                levels[max(position + 1 - WINDOW, 0) : position + 1],
                levels[position + 1 : position + 1 + WINDOW],
            )
            # A median of n runs has about π / 2n of one run's variance.
            median_noise = noise * math.sqrt(math.pi / 2 * (1 / len(before) + 1 / len(after)))
            if statistics.median(after) - statistics.median(before) > max(_FLOOR, median_noise):
                yield step


def find_regressions(points: list[Point], among: int) -> list[Regression]:
    """Each point against the one before it, as one `among` the benchmarks of a history."""
    latest = points[-1]
    if latest.benchmark.role != OURS and any(other.role != OTHER for other in latest.case.values()):
        return []  # No commit of ours changes a peer or a hardware bound.
    steps = [_step(base, head) for base, head in itertools.pairwise(points)]
    if len(steps) >= STEPS_THAT_SHOW_DRIFT:
        steps, among = list(_standing_out(steps, among)), 1  # That test has allowed for being one among many.
    found = []
    for base, head, _, yardstick in (step for step in steps if step.size > _FLOOR):
        before, after = base.benchmark, head.benchmark
        if yardstick:
            before, after = (
                Benchmark.from_samples(ratios, name="", case="", rival="")
                for ratios in _relative_samples((base, head), yardstick)
            )
        judgement = judge(before, after, among=among)
        if judgement.verdict == SLOWER:
            found.append(Regression(base.run, head.run, judgement.ratio, yardstick.rival if yardstick else None))
    return found
