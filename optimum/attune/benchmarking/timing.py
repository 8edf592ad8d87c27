"""Times rivals against each other, so that a machine's drift falls on all of them alike."""

import contextlib
import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .meters import Meter, meter_for


@dataclass
class Timing:
    """One rival's measurements. Times are seconds per call."""

    first_call: float
    peak_memory: int | None = None  # Bytes above those held before the call.
    calls_per_sample: int = 1
    samples: list[float] = field(default_factory=list)  # Sample i of every rival comes from round i.

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def time_rivals(
    rivals: Mapping[str, Callable[[], object]],
    device: torch.device | str,
    *,
    seconds: float = 2.0,
    min_rounds: int = 8,
    max_rounds: int = 40,
    sample_seconds: float = 0.02,
    memory: bool = True,
    warm_ups: int = 0,
    inspect: Callable[[str, Any], object] | None = None,
    progress: Callable[[int, int], object] | None = None,
    on_error: Callable[[str, Exception], object] | None = None,
) -> dict[str, Timing]:
    """Warm each rival up, then time all of them once a round, in a new random order each round.

    Args:
        rivals: Calls by name. Each is called at least twice before the rounds.
        device: Where the work runs. It is synchronised before and after every sample.
        seconds: Roughly how long the rounds take in all, within `min_rounds` and `max_rounds`.
        sample_seconds: Quicker calls are repeated back to back to fill a sample, as often for every rival.
        memory: Whether to measure peak memory.
        warm_ups: Further calls after the first. What a rival comes to hold during them counts towards its memory.
        inspect: Given each rival's name and first result, off the clock. It raises to reject the rival.
        progress: Called with the rounds done and their total, before the first round and after each.
        on_error: Given the name and error of a rival that raises, which is then left out. By default the error rises.
    """
    if not 1 <= min_rounds <= max_rounds:
        raise ValueError(f"rounds must satisfy 1 <= min_rounds <= max_rounds, got {min_rounds} and {max_rounds}")
    meter = meter_for(device)
    timings: dict[str, Timing] = {}

    @contextlib.contextmanager
    def dropped_on_error(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if on_error is None:
                raise
            timings.pop(name, None)
            on_error(name, error)

    warm: list[float] = []
    for name, call in rivals.items():
        with dropped_on_error(name):
            timings[name] = _first_call(meter, name, call, inspect)
            held = meter.growth(lambda call=call: [call() is None for _ in range(warm_ups)]) if warm_ups else 0  # type: ignore[misc]
            start = time.perf_counter()
            if memory and (peak := meter.peak_memory(call)) is not None:
                timings[name].peak_memory = peak + held
            spent = time.perf_counter() - start
            # A long call is not repeated just to learn that it is long.
            warm.append(spent if spent > 10 * sample_seconds else max(meter.elapsed(call), 1e-9))
    if not timings:
        return timings

    # Enough calls for the fastest rival, unless that makes the slowest one's samples very long.
    repeats = max(1, math.ceil(sample_seconds / max(min(warm), max(warm) / 10)))
    rounds = min(max(round(seconds / (repeats * sum(warm))), min_rounds), max_rounds)
    shuffler = random.Random()
    if progress:
        progress(0, rounds)
    with _no_garbage_collection():
        for done in range(1, rounds + 1):
            for name in shuffler.sample(list(timings), len(timings)):
                with dropped_on_error(name):
                    timings[name].calls_per_sample = repeats
                    timings[name].samples.append(_on_a_roomy_stack(meter.elapsed, rivals[name], repeats))
                gc.collect(0)
            if progress:
                progress(done, rounds)
    return timings


def _on_a_roomy_stack(function: Callable[..., float], *arguments: Any) -> float:
    """CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever calls cross a chunk's end.

    Which rival pays for that depends on how deep the caller is, and it moves a small model's time by up to 10%.
    A frame of just over 128 KiB gets a chunk of 256, whose rest holds all the calls below it.
    """
    return function(*arguments)


_on_a_roomy_stack.__code__ = _on_a_roomy_stack.__code__.replace(co_stacksize=2**14)


def _first_call(
    meter: Meter, name: str, call: Callable[[], object], inspect: Callable[[str, Any], object] | None
) -> Timing:
    results = []
    timing = Timing(first_call=meter.elapsed(lambda: results.append(call())))
    if inspect:
        inspect(name, results[0])
    return timing


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection would charge one rival for the garbage of all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
