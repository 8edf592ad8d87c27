"""The terms in which a benchmark is written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
MODEL_ROUNDS = 12  # The fewest for a whole model. Four rounds that spread by 8% cannot show a slowdown of a quarter.


class Unavailable(Exception):
    """A rival cannot run here, for an ordinary reason such as a package that is not installed."""


class Disagreement(Exception):
    """A rival's result is wrong, so its time means nothing."""


@dataclass(frozen=True)
class Rival:
    """One way to do a case's work."""

    role: str  # "ours", "peer" or "other"
    prepare: Callable[[], Call]  # Does what a careful user would do once, and returns the call to time.
    verify: Callable[[Any], dict[str, Any]]  # Raises Disagreement for a wrong result, or returns facts to record.


@dataclass(frozen=True)
class Case:
    """A piece of work and the rivals that do it."""

    suite: str
    title: str
    device_type: str | None  # None for any device.
    rivals: Callable[[torch.device], dict[str, Rival]]
    gated: tuple[str, ...] = ()  # The rivals that the gate watches.
    compiled: tuple[str, ...] = ()  # The rivals that compile kernels on their first call.
    steps: int = 1  # A call does the work this many times, and its time is divided by it.
    timing: dict[str, Any] = field(default_factory=dict)  # Options of `time_rivals`.

    @property
    def name(self) -> str:
        return f"{self.suite} {self.title}"


def without_handover(rivals: Callable[[torch.device], dict[str, Rival]], device: torch.device) -> dict[str, Rival]:
    """Backward on the calling thread. A model hands over to autograd's GPU thread once a step, not once a layer."""

    def prepare(rival: Rival) -> Call:
        call = rival.prepare()

        def on_this_thread() -> object:
            with torch.autograd.set_multithreading_enabled(False):
                return call()

        return on_this_thread

    return {name: Rival(rival.role, partial(prepare, rival), rival.verify) for name, rival in rivals(device).items()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        raise Disagreement(f"the result has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.detach().float(), expected.detach().float()
    return ((actual - expected).norm() / expected.norm()).item()


def require_close(actual: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> dict[str, Any]:
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    if not all(error <= tolerance for error in errors):
        raise Disagreement(f"relative errors {', '.join(f'{error:.2g}' for error in errors)}; the limit is {tolerance}")
    return {"error": float(f"{max(errors):.2g}")}


def ragged_lengths(batch: int, length: int) -> list[int]:
    """Lengths evenly spread from an eighth of `length` to all of it: 44% of such a batch is padding."""
    return torch.linspace(length / 8, length, batch).round().int().tolist()


def real_tokens(lengths: list[int], device: torch.device) -> Tensor:
    """Bool `[B, T]` for a right-padded batch."""
    return torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
