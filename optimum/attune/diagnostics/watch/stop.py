"""Once a gradient is a fault: saves the step, names the origin, and makes the error that every rank raises."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ..finding import Finding, printable
from . import files, replaying, weights
from .ranks import Ranks
from .step import Step

_log = logging.getLogger(__name__)


class NonFiniteGradientError(FloatingPointError):
    """A gradient is NaN or infinite, and the optimizer has not stepped.

    Attributes:
        step: The optimizer step, counted from 1.
        finding: The origin, or None if a replay could not name it.
        path: The file for `replay`, or None if none was written.
    """

    def __init__(self, message: str, step: int = 0, finding: Finding | None = None, path: Path | None = None) -> None:
        super().__init__(message)
        self.step, self.finding, self.path = step, finding, path


@dataclass
class _Evidence:
    """One rank's. It travels to the others as JSON."""

    spoiled: list[str]  # the parameters whose gradients are not finite
    finding: dict[str, Any] | None = None
    path: str | None = None
    was_replayed: bool = False
    notes: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting(self, failure: str) -> Iterator[None]:
        """One rank must not raise alone, or the others would wait for it; and the rest of the evidence is wanted."""
        try:
            yield
        except Exception as error:
            self.notes.append(f"{failure}: {type(error).__name__}: {error}")

    def strength(self) -> tuple[bool, ...]:
        # Where ranks exchange activations, a value from another rank looks like a bad input.
        is_own = self.finding is not None and self.finding["subject"] != "input"
        return is_own, self.finding is not None, bool(self.spoiled), self.path is not None


@dataclass(frozen=True)
class Stop:
    model: nn.Module
    ranks: Ranks
    folder: Path
    save_weights: weights.Choice

    def require_room(self) -> None:
        """Raise OSError on every rank, unless all can write their files."""
        kept = weights.chosen(self.model, self.save_weights).values() if self.ranks.rank == 0 else ()
        problem = None
        try:
            files.require_room(self.folder, sum(x.numel() * x.element_size() for x in kept))
        except OSError as error:
            problem = f"the NaN watch cannot write to {os.fspath(self.folder)!r}: {error}"
        for rank, text in enumerate(self.ranks.gather(problem)):
            if text:
                raise OSError(self._on(rank) + text)

    def error(self, step: Step, number: int, spoiled: list[str], *, despite_scale: bool) -> NonFiniteGradientError:
        stem = f"step-{number}-{self.ranks.gather(secrets.token_hex(4))[0]}"
        name = f"{stem}-rank{self.ranks.rank}" if self.ranks.count > 1 else stem
        path, weights_path = self.folder / f"{name}.safetensors", self.folder / f"{stem}-weights.safetensors"
        saves_weights, mine = self.save_weights != "none", _Evidence(spoiled)
        if step.gap:
            mine.notes.append(f"The step can be neither replayed nor saved: {step.gap}.")
        else:
            with mine.noting("The step was not saved"):
                files.write(path, files.STEP, step.body(weights_path.name if saves_weights else None), step.tensors)
                mine.path = os.fspath(path)
        if not self.ranks.any(step.gap is not None):  # A model's passes may communicate, as FSDP's do.
            with mine.noting("The replay that names the origin failed"):
                finding = replaying.diagnose(self.model, step)
                mine.finding, mine.was_replayed = None if finding is None else finding.to_dict(), True
                if finding and saves_weights:  # The process may not survive writing a large model.
                    where = f"{self._on(self.ranks.rank)}{finding}"
                    _log.error("Saving the weights after a non-finite gradient at step %d.\n%s", number, where)
        if self.ranks.any(mine.path is not None) and saves_weights:
            with mine.noting("The weights were not saved"):
                copies = weights.on_host(weights.chosen(self.model, self.save_weights), keep=self.ranks.rank == 0)
                if self.ranks.rank == 0:
                    files.write(weights_path, files.WEIGHTS, {}, copies)
        return self._summary(number, despite_scale, [_Evidence(**it) for it in self.ranks.gather(asdict(mine))])

    def _summary(self, number: int, despite_scale: bool, everyone: list[_Evidence]) -> NonFiniteGradientError:
        rank, best = max(enumerate(everyone), key=lambda it: it[1].strength())
        scale = ", whatever the loss scale" if despite_scale else ""
        lines, finding = [f"Non-finite gradient at step {number}{scale}. The optimizer has not stepped."], None
        if best.finding:
            fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in best.finding.items()}
            finding = Finding(**fields)
            lines += f"{self._on(rank)}{finding}".splitlines()
        else:
            names = ", ".join(best.spoiled[:3]) + ", ..." * (len(best.spoiled) > 3)
            lines.append(f"{self._on(rank)}Not finite in {len(best.spoiled)} of the gradients: {names}")
            if all(it.was_replayed for it in everyone):
                lines.append(
                    "A replay of the step was finite. Look at code that uses the weights outside the model's forward "
                    "(a penalty), that edits gradients (clipping, hooks), or that differs from run to run."
                )
        lines += [self._on(place) + note for place, it in enumerate(everyone) for note in it.notes]
        if best.path:
            lines.append(f"To run the step again: attune.replay(model, {best.path!r})")
        path = Path(best.path) if best.path else None
        return NonFiniteGradientError("\n".join(map(printable, lines)), number, finding, path)

    def _on(self, rank: int) -> str:
        return f"[rank {rank}] " if self.ranks.count > 1 else ""
