"""The verdicts along one history: each run of a benchmark against the one before, and against where it last settled.

The verdict is that of `compare`. A history adds three things that two runs cannot show: a creep of steps that are
each too small, how much a benchmark wanders from run to run, and that two runs are of the same code.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..machine import Cases, Machine, scatter
from ..results import OURS, Run
from ..verdicts import (
    CONFIDENCE,
    FASTER,
    MACHINE_MOVED,
    MEMORY,
    METRICS,
    NOISY,
    SLOWER,
    THRESHOLD,
    UNCHANGED,
    Judgement,
    judge,
    judge_memory,
)

STEPS_THAT_SHOW_NOISE = 8
WINDOW = 7  # The runs on either side of a step that show whether it lasted.


class Step(NamedTuple):
    """A verdict between two runs, which are given by their positions."""

    base: int
    run: int
    judgement: Judgement
    recovered: bool = False  # Of a regression: the latest run is back at the base's level.


class Verdicts(NamedTuple):
    """On one benchmark."""

    regressions: list[Step]
    latest: list[Step]  # One for each metric that was measured twice.


class History:
    """The runs of one machine and set of libraries, oldest first."""

    def __init__(self, runs: list[Run], threshold: float = THRESHOLD) -> None:
        self.runs, self.threshold = runs, threshold
        self.cases = [Cases(run) for run in runs]
        # By name, in the order of the latest run that has them: the positions of the runs that measured it.
        self.positions: dict[str, list[int]] = {it.name: [] for run in reversed(runs) for it in run.benchmarks}
        for position, run in enumerate(runs):
            for benchmark in run.benchmarks:
                self.positions[benchmark.name].append(position)
        self._machines: dict[tuple[int, int], Machine] = {}
        self._among: dict[tuple[int, int], int] = {}

    @functools.cached_property
    def verdicts(self) -> dict[str, Verdicts]:
        """By name, on all but the references."""
        latest = {name: self.cases[positions[-1]] for name, positions in self.positions.items()}
        return {name: self.verdicts_on(name) for name, it in latest.items() if not it.is_reference(it.by_name[name])}

    def _machine(self, base: int, run: int) -> Machine:
        if (base, run) not in self._machines:
            before, after = self.cases[base], self.cases[run]
            self._machines[base, run] = Machine(before, after)
            shared = (it for it in after.run.benchmarks if it.name in before.by_name and not after.is_reference(it))
            self._among[base, run] = max(sum(1 for _ in shared), 1)
        return self._machines[base, run]

    def verdicts_on(self, name: str) -> Verdicts:
        found = Verdicts([], [])
        for metric in METRICS:
            positions = [i for i in self.positions[name] if metric != MEMORY or self.cases[i].by_name[name].memory]
            if len(positions) < 2:
                continue
            sigma, lasting = (0.0, set()) if metric == MEMORY else self._noise(name, positions)
            steps = list(self._walk(name, metric, positions, sigma, lasting))
            found.latest.append(steps[-1])
            for step in steps:
                if step.judgement.verdict == SLOWER:
                    now = step if step is steps[-1] else self._step(name, metric, step.base, positions[-1], sigma)
                    found.regressions.append(step._replace(recovered=now.judgement.verdict in (UNCHANGED, FASTER)))
        return found

    def _walk(self, name: str, metric: str, positions: list[int], sigma: float, lasting: set[int]) -> Iterator[Step]:
        settled = 0  # Where the last change was found.
        for index, (before, run) in enumerate(itertools.pairwise(positions), 1):
            step = self._step(name, metric, before, run, 0.0 if run in lasting else sigma)
            start = settled if run == positions[-1] else max(settled, index - WINDOW)
            if step.judgement.verdict != SLOWER and start < index - 1 and not self._same_code(name, before, run):
                creep = self._step(name, metric, positions[start], run, sigma)
                step = creep if creep.judgement.verdict == SLOWER else step
            if step.judgement.verdict in (SLOWER, FASTER):
                settled = index
            yield step

    def _step(self, name: str, metric: str, base: int, run: int, sigma: float) -> Step:
        machine = self._machine(base, run)
        pair = machine.base.by_name[name], machine.head.by_name[name]
        if metric == MEMORY:
            judgement = judge_memory(*pair, machine, self.threshold)
            assert judgement is not None
        else:
            # A long history gives chance many more tries.
            tries = len(self.runs) if sigma else 1
            judgement = judge(*pair, self.threshold, self._among[base, run] * tries, machine, sigma)
        if judgement.verdict in (SLOWER, FASTER) and self._same_code(name, base, run):
            judgement = replace(judgement, verdict=NOISY, cause=MACHINE_MOVED)
        return Step(base, run, judgement)

    def _same_code(self, name: str, base: int, run: int) -> bool:
        """Another project's commit need not be that of the code which it measures."""
        first, second = self.runs[base], self.runs[run]
        is_clean = first.commit is not None and not first.dirty and not second.dirty
        is_same = (first.commit, first.versions) == (second.commit, second.versions)
        return is_clean and is_same and self.cases[run].by_name[name].role == OURS

    def _noise(self, name: str, positions: list[int]) -> tuple[float, set[int]]:
        """The usual size of a step, and the runs at which a step within that size lasted."""
        if len(positions) <= STEPS_THAT_SHOW_NOISE:
            return 0.0, set()
        sizes = [
            self._machine(base, run).unexplained(self.cases[base].by_name[name], self.cases[run].by_name[name]).value
            for base, run in itertools.pairwise(positions)
        ]
        sigma = scatter([*sizes, *(-size for size in sizes)])  # About zero, even where up and down take turns.
        levels = list(itertools.accumulate(sizes, initial=0.0))
        tries = self._among[positions[-2], positions[-1]] * len(sizes)
        noise = sigma / math.sqrt(2) * statistics.NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / tries)
        lasting = set()
        for index, size in enumerate(sizes, 1):
            start = max(index - WINDOW, 0)
            if size == max(sizes[start : index - 1 + WINDOW]):
                before, after = levels[start:index], levels[index : index + WINDOW]
                # A median of n runs has about π / 2n of one run's variance.
                margin = noise * math.sqrt(math.pi / 2 * (1 / len(before) + 1 / len(after)))
                if statistics.median(after) - statistics.median(before) > max(math.log1p(self.threshold), margin):
                    lasting.add(positions[index])
        return sigma, lasting
