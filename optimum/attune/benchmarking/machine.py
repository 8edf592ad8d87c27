"""What the machine did between two runs, read from the references: benchmarks that no commit of ours changes."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .intervals import IQR_IN_SIGMAS, Level, are_paired, time_change
from .results import OTHER, OURS, PEER, WORK, Benchmark, Run

MIN_REFERENCES = 5  # Fewer say nothing of a whole run.
Pair = tuple[Benchmark, Benchmark]  # In the base run and in the head run.


class Drift(NamedTuple):
    """How a whole run's times moved, in logarithms."""

    median: float
    sigma: float  # Of one benchmark's change about that median.
    largest: float


class Cases:
    """A run's benchmarks, sorted into those that are judged and the references."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.by_name = {benchmark.name: benchmark for benchmark in run.benchmarks}
        self.by_case: dict[str, list[Benchmark]] = defaultdict(list)
        for benchmark in run.benchmarks:
            self.by_case[benchmark.case].append(benchmark)

    def is_reference(self, benchmark: Benchmark) -> bool:
        """A peer, or a hardware bound beside our code."""
        if benchmark.role == OTHER:
            return any(other.role != OTHER for other in self.by_case[benchmark.case])
        return benchmark.role == PEER

    def references_of(self, benchmark: Benchmark) -> list[Benchmark]:
        case = self.by_case[benchmark.case]
        if benchmark.role == OURS:
            return [other for other in case if other.role != OURS]
        # A study's rows are read against its first.
        return case[:1] if case[0] is not benchmark and are_paired(case[0], benchmark) else []


class Machine:
    """The evidence that two runs hold of everything but the judged code."""

    def __init__(self, base: Cases, head: Cases) -> None:
        self.base, self.head = base, head
        # An accelerator's allocator counts bytes. On a CPU only the process's resident memory is known.
        self.counts_memory = all(side.run.device != "cpu" and not side.run.threads for side in (base, head))

    def references_of(self, benchmark: Benchmark) -> list[Pair]:
        """Those of the case of one of head's benchmarks."""
        return self._in_both(self.head.references_of(benchmark))

    def _in_both(self, benchmarks: Sequence[Benchmark]) -> list[Pair]:
        pairs = ((self.base.by_name.get(head.name), head) for head in benchmarks)
        return [(base, head) for base, head in pairs if base and base.facts.get(WORK) == head.facts.get(WORK)]

    @functools.cached_property
    def _references(self) -> list[Pair]:
        return self._in_both([one for one in self.head.run.benchmarks if self.head.is_reference(one)])

    @functools.cached_property
    def drift(self) -> Drift | None:
        changes = _known([time_change(*pair) for pair in self._references])
        if len(changes) < MIN_REFERENCES:
            return None
        # Each spread holds more than the noise: the first what moved whole cases, the second what commits changed.
        ours = self._in_both([one for one in self.head.run.benchmarks if one.role == OURS])
        spreads = (changes, _known([self.unexplained(*pair) for pair in ours]))
        sigma = min(scatter(spread) for spread in spreads if len(spread) >= MIN_REFERENCES)
        return Drift(statistics.median(changes), sigma, max(map(abs, changes)))

    @functools.cached_property
    def memory_scatter(self) -> float:
        """The upper quartile of the shares by which the peaks moved, either way."""
        peaks = ((base.memory, head.memory) for base, head in self._in_both(self.head.run.benchmarks))
        shares = sorted(max(before, after) / min(before, after) - 1 for before, after in peaks if before and after)
        return shares[(len(shares) - 1) * 3 // 4] if shares else 0.0

    def unexplained(self, base: Benchmark, head: Benchmark) -> Level:
        """A benchmark's change, less the typical change of its references."""
        own, moves = time_change(base, head), [time_change(*pair).value for pair in self.references_of(head)]
        return own._replace(value=own.value - statistics.median(moves or [0.0]))


def _known(changes: list[Level]) -> list[float]:
    return [change.value for change in changes if change.degrees]


def scatter(values: Sequence[float]) -> float:
    """A standard deviation to which a few real changes add nothing."""
    centre = statistics.median(values)
    return 2 * statistics.median(abs(value - centre) for value in values) / IQR_IN_SIGMAS
