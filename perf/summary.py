"""The table of ratios that ends a run of the suites."""

import statistics
from collections.abc import Iterator

from optimum.attune.benchmarking.results import OTHER, OURS, PEER, Benchmark

from .race import Outcome


def _ratio(numerator: Benchmark, denominator: Benchmark) -> float:
    """The median over rounds, in which drift cancels."""
    return statistics.median(a / b for a, b in zip(numerator.samples, denominator.samples, strict=True))


def _remarks(benchmark: Benchmark, everyone: list[Benchmark]) -> Iterator[str]:
    yardsticks = [other for other in everyone if other.role == PEER or "bytes_moved" in other.facts]
    if not yardsticks and everyone[0].role == OTHER:
        yield f"{_ratio(benchmark, everyone[0]):.3f}x the time of {everyone[0].rival}"
    elif benchmark.role == OURS:
        yield from (f"{_ratio(other, benchmark):.2f}x {other.rival}" for other in yardsticks)
    for fact, value in benchmark.facts.items():
        if fact == "bytes_moved":
            yield f"{value / benchmark.median / 1e9:.0f} GB/s"
        elif fact != "error" or any(name.startswith("error_") for name in benchmark.facts):
            yield f"{fact}={value}"


def summary_lines(outcomes: dict[str, Outcome]) -> Iterator[str]:
    yield f"{'':26}{'median ms':>10}{'IQR':>6}{'peak MiB':>10}{'first s':>9}  speed against (above 1x is faster)"
    for case, outcome in outcomes.items():
        yield case
        for row in outcome.benchmarks:
            memory = "" if row.memory is None else f"{row.memory / 2**20:.0f}"
            first = "" if row.first_call is None else f"{row.first_call:.2f}"
            figures = f"{row.median * 1e3:10.3f}{(row.q3 - row.q1) / row.median:6.0%}{memory:>10}{first:>9}"
            yield f"  {row.rival:24}{figures}  {', '.join(_remarks(row, outcome.benchmarks))}".rstrip()
        yield from (f"  {rival:24}skipped: {reason}" for rival, reason in outcome.skipped.items())
        for rival, reason in outcome.failed.items():
            yield f"  {rival:24}FAILED: {reason.strip().splitlines()[-1][:200]}"
