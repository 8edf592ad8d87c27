"""Runs one case: prepares its rivals, checks their results, and times those that are right."""

import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from optimum.attune import BackendError
from optimum.attune.benchmarking.meters import meter_for
from optimum.attune.benchmarking.results import Benchmark
from optimum.attune.benchmarking.timing import time_rivals

from .cases.base import Case, Unavailable


@dataclass
class Outcome:
    """What came of a case. `skipped` and `failed` give the reason by rival."""

    benchmarks: list[Benchmark] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def race(case: Case, device: torch.device, wanted: Callable[[str], bool] = lambda rival: True) -> Outcome:
    meter_for(device).release_memory()  # The last case's models may still hold the device's memory.
    outcome = Outcome()
    rivals = {name: rival for name, rival in case.rivals(device).items() if wanted(name)}
    facts: dict[str, dict[str, Any]] = {}

    def set_aside(name: str, error: Exception) -> None:
        # A backend may decline a case. That no backend takes it is a failure.
        if isinstance(error, Unavailable) or (isinstance(error, BackendError) and str(error).startswith("backend ")):
            outcome.skipped[name] = str(error)
        else:
            outcome.failed[name] = "".join(traceback.format_exception(error, limit=-6))[-3000:]

    def verify(name: str, result: object) -> None:
        facts[name] = rivals[name].verify(result)

    calls = {}
    for name, rival in rivals.items():
        try:
            calls[name] = rival.prepare()
        except Exception as error:
            set_aside(name, error)
    interleaving = uuid.uuid4().hex[:8]
    for name, timing in time_rivals(calls, device, inspect=verify, on_error=set_aside, **case.timing).items():
        outcome.benchmarks.append(
            Benchmark.from_samples(
                [sample / case.steps for sample in timing.samples],
                name=f"{case.name}: {name}",
                case=case.name,
                rival=name,
                role=rivals[name].role,
                peak_memory=timing.peak_memory,
                first_call=timing.first_call,
                interleaving=interleaving,
                facts=facts[name],
            )
        )
    return outcome
