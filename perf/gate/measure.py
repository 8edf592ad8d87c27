"""Measures two revisions in turn, in fresh pairs of processes, until each benchmark's verdict is clear."""

import contextlib
import math
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from optimum.attune.benchmarking.compare import THRESHOLD, Comparison, compare_runs, judge
from optimum.attune.benchmarking.results import OURS, Benchmark, Run

from .. import store
from ..cases import cases_for
from ..cases.base import Case
from .sides import GateError, Side, SideError, copies

SAMPLE_SECONDS = 0.01
MIN_ROUNDS = 3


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
    errors: dict[str, str] = field(default_factory=dict)
    interleaving: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    @property
    def name(self) -> str:
        return f"{self.case.name}: {self.rival}"

    def benchmark(self, side: str) -> Benchmark:
        fields = {"name": self.name, "case": self.case.name, "rival": self.rival, "role": OURS}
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


def _measure_in(sides: list[Side], watched: Watched, seconds: float) -> None:
    call_seconds = []
    for side in sides:
        try:
            call_seconds.append(side.ask("prepare", watched.case.name, watched.rival, watched.pairs == 0))
        except SideError as error:
            watched.errors[side.name] = str(error)
    if watched.errors:
        return
    if watched.pairs == 0:
        watched.calls = math.ceil(SAMPLE_SECONDS / max(*call_seconds, 1e-7))
        watched.rounds = max(MIN_ROUNDS, round(seconds / (watched.calls * sum(call_seconds))))
    # In strict turns, so that every sample finds the caches as the other side left them.
    for side in sides * watched.rounds:
        try:
            watched.samples[side.name].append(side.ask("sample", watched.calls) / watched.case.steps)
        except SideError as error:
            watched.errors[side.name] = str(error)
            return
    watched.pairs += 1


def _measure_pair(
    number: int, roots: dict[str, Path], open_: list[Watched], device: torch.device, threads: int, seconds: float
) -> None:
    core = None
    if device.type == "cpu" and threads == 1 and hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))  # Cores differ in speed from moment to moment, so the sides share one.
        core = cores[number // 2 % len(cores)]
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(Side(name, device)) for name in sorted(roots, reverse=number % 2 == 1)]
        for side in sides:
            try:
                side.ask("load", roots[side.name], str(device), threads, core)
            except SideError as error:
                raise GateError(f"{side.name} cannot be imported: {error}") from None
        for watched in open_:
            _measure_in(sides, watched, seconds)


def _is_clear(watched: Watched, threshold: float, among: int) -> bool:
    """Stopping takes an interval wholly on one side of the threshold.

    That is more than a verdict takes, so that looking again and again hardly adds to the chance of a wrong one.
    """
    ratio = judge(watched.benchmark("base"), watched.benchmark("head"), threshold, among).ratio
    return not ratio.low <= 1 + threshold < ratio.high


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
    with copies(repository, commits["base"]["commit"]) as roots:
        open_ = benchmarks
        for number in range(effort.max_pairs):
            say(f"pair of processes {number + 1} of at most {effort.max_pairs}: {len(open_)} to measure")
            _measure_pair(number, roots, open_, device, threads, effort.seconds)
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
