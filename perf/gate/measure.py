"""Measures two revisions in turn, in fresh pairs of processes, until each benchmark's verdict is clear."""

import contextlib
import math
import os
import uuid
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from optimum.attune.benchmarking.compare import Comparison, compare_runs
from optimum.attune.benchmarking.results import OURS, Benchmark, Run
from optimum.attune.benchmarking.verdicts import NOISY, SLOWER, THRESHOLD, judge

from .. import store
from ..cases import cases_for
from ..cases.base import Case
from .sides import GateError, Side, ask_all, copies

SAMPLE_SECONDS = {False: 0.01, True: 0.05}  # Sides that share a core need many of the scheduler's turns to a sample.
MIN_ROUNDS = 3
MEMORY_PAIRS = 3


class _CannotRun(Exception):
    """A side raised an error."""


@dataclass(frozen=True)
class Effort:
    min_pairs: int = 6
    max_pairs: int = 30
    seconds: float = 1.0  # Of timing, for each benchmark in each pair of processes.


@dataclass
class Watched:
    """One benchmark, and all that is known of it so far."""

    case: Case
    rival: str
    calls: int = 0  # To a sample.
    rounds: int = 0  # In each pair of processes.
    pairs: int = 0
    samples: dict[str, list[float]] = field(default_factory=lambda: {"base": [], "head": []})
    peaks: dict[str, list[int]] = field(default_factory=lambda: {"base": [], "head": []})
    errors: dict[str, str] = field(default_factory=dict)
    interleaving: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def name(self) -> str:
        return f"{self.case.name}: {self.rival}"

    def benchmark(self, side: str) -> Benchmark:
        fields: dict[str, Any] = {"name": self.name, "case": self.case.name, "rival": self.rival, "role": OURS}
        fields["peak_memory"] = min(self.peaks[side], default=None)  # A process's own noise only adds to it.
        return Benchmark.from_samples(self.samples[side], interleaving=self.interleaving, batches=self.pairs, **fields)


def watched_benchmarks(device: torch.device, words: list[str]) -> list[Watched]:
    """The gated benchmarks whose names hold any of `words`, or all of them."""
    every = [Watched(case, rival) for case in cases_for(device).values() for rival in case.gated]
    for word in words:
        if not any(word in watched.name for watched in every):
            raise GateError(f"no benchmark's name holds {word!r}; they are: {'; '.join(w.name for w in every)}")
    if not every:
        raise GateError(f"there are no benchmarks for {device.type}")
    return [watched for watched in every if not words or any(word in watched.name for word in words)]


def _measure_in(sides: list[Side], watched: Watched, seconds: float, together: bool) -> None:
    def results(method: str, *arguments: object, together: bool = False) -> dict[str, Any]:
        answers = ask_all(sides, method, *arguments, together=together)
        watched.errors = {side: answer.error for side, answer in answers.items() if answer.error}
        if watched.errors:
            raise _CannotRun
        return {side: answer.result for side, answer in answers.items()}

    with contextlib.suppress(_CannotRun):
        results("prepare", watched.case.name, watched.rival, watched.pairs == 0)
        if watched.pairs < MEMORY_PAIRS and watched.case.timing.get("memory", True):
            for side, peak in results("peak_memory").items():
                watched.peaks[side] += [] if peak is None else [peak]
        if watched.pairs == 0:
            call_seconds = results("sample", 1).values()
            watched.calls = math.ceil(SAMPLE_SECONDS[together] / max(*call_seconds, 1e-7))
            watched.rounds = max(MIN_ROUNDS, round(seconds / (watched.calls * sum(call_seconds))))
        # In strict turns, so that every sample finds the caches as the other side left them.
        for _ in range(watched.rounds):
            for side, sample in results("sample", watched.calls, together=together).items():
                watched.samples[side].append(sample / watched.case.steps)
        watched.pairs += 1


def _can_share_a_core(sides: list[Side]) -> bool:
    """Whether the stopwatch stops while the other side has the core.

    Then both sides run at once and the scheduler alternates them every few milliseconds, within a call. A shared
    machine changes speed too often for turns of a whole call to cancel it as well.
    """
    answers = ask_all(sides, "share_uncounted", 0.02, together=True).values()
    return any(not answer.error and answer.result > 0.2 for answer in answers)


def _fresh_pairs(
    roots: dict[str, Path], device: torch.device, threads: int, effort: Effort
) -> Generator[tuple[list[Side], bool], None, None]:
    """Pairs of loaded processes, each with whether its sides can work together. A pair ends when the next is taken.

    An accelerator's processes cannot be forked, and take longer to import than to measure. So several pairs import at
    once where there are cores for it, and all have finished before any is timed.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    at_once = 1 if device.type == "cpu" else max(min(effort.min_pairs, len(cores) // 2), 1)
    share_a_core = device.type == "cpu" and threads == 1 and bool(cores)
    for first in range(0, effort.max_pairs, at_once):
        with contextlib.ExitStack() as stack:
            pairs = []
            for number in range(first, min(first + at_once, effort.max_pairs)):
                # Cores differ in speed from moment to moment, so the sides share one.
                core = cores[number // 2 % len(cores)] if share_a_core else None
                names = sorted(roots, reverse=number % 2 == 1)
                pairs.append([stack.enter_context(Side(name, device)) for name in names])
                for side in pairs[-1]:
                    side.tell("load", roots[side.name], str(device), threads, core)
            for side in (side for sides in pairs for side in sides):
                if error := side.answer().error:
                    raise GateError(f"{side.name} cannot be imported: {error}")
            for sides in pairs:
                yield sides, share_a_core and _can_share_a_core(sides)
                for side in sides:
                    side.close()


def _is_clear(watched: Watched, threshold: float, among: int) -> bool:
    """Stopping takes an interval wholly under the threshold, or a regression whose interval clears half of it.

    That is more than a regression's verdict takes, so that looking again and again hardly adds false alarms.
    """
    judgement = judge(watched.benchmark("base"), watched.benchmark("head"), threshold, among)
    if judgement.verdict == SLOWER:
        return judgement.ratio.low > 1 + threshold / 2
    return judgement.verdict != NOISY


def run_gate(
    repository: Path,
    revision: str,
    benchmarks: list[Watched],
    device: torch.device,
    *,
    threads: int = 1,
    threshold: float = THRESHOLD,
    effort: Effort = Effort(),
    say: Callable[[str], object] = lambda line: None,
) -> Comparison:
    """Judge the working tree of `repository` against `revision`. What could not run is left in `Watched.errors`."""
    try:
        commits = {"base": store.describe_commit(repository, revision), "head": store.describe_working_tree(repository)}
    except store.GitError as error:
        raise GateError(f"cannot find the commit {revision!r}: {error}") from None
    with (
        copies(repository, commits["base"]["commit"]) as roots,
        contextlib.closing(_fresh_pairs(roots, device, threads, effort)) as pairs,
    ):
        open_ = benchmarks
        for number, (sides, together) in enumerate(pairs):
            say(f"pair of processes {number + 1} of at most {effort.max_pairs}: {len(open_)} to measure")
            for watched in open_:
                _measure_in(sides, watched, effort.seconds, together)
            measured = [watched for watched in benchmarks if not watched.errors]
            open_ = [watched for watched in open_ if not watched.errors]
            if number + 1 >= effort.min_pairs:
                open_ = [watched for watched in open_ if not _is_clear(watched, threshold, len(measured))]
            if not open_:
                break

    failures = [f"{w.name} failed on {side}: {error}" for w in benchmarks for side, error in w.errors.items()]
    if not measured:
        raise GateError("no benchmark ran on both sides. " + " ".join(failures))
    setup = {"time": store.now(), **store.describe_setup(device, threads)}
    base, head = (Run(tuple(w.benchmark(side) for w in measured), **commits[side], **setup) for side in commits)
    comparison = compare_runs(base, head, threshold)
    return replace(
        comparison,
        missing=[watched.name for watched in benchmarks if "head" in watched.errors],
        new=[watched.name for watched in benchmarks if watched.errors.keys() == {"base"}],
        warnings=comparison.warnings + failures,
    )
