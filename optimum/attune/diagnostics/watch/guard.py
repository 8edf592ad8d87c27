"""Judges a step's gradients, and on a fault gathers the evidence and stops every rank."""

import contextlib
import logging
import os
import secrets
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..finding import Finding, printable
from . import files, replaying, weights
from .finite import has_non_finite_gradient, suspicion
from .ranks import Ranks
from .recorder import Recorder
from .step import Step
from .wrappers import bare, is_sharded, plain_name

# float16's smallest normal number. Gradients that overflow at a loss scale below it are not merely large.
LOWEST_SCALE = 2.0**-14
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


def require_choice(save_weights: object) -> None:
    if save_weights not in get_args(weights.Choice):
        raise ValueError(f'save_weights must be "all", "trainable" or "none", not {save_weights!r}')


class Guard:
    """Records `model` until `stack` closes."""

    def __init__(
        self,
        model: nn.Module,
        scaler: torch.amp.GradScaler | None,
        folder: str | os.PathLike[str],
        save_weights: weights.Choice,
        stack: contextlib.ExitStack,
    ) -> None:
        if any(type(module).__name__ in ("FullyShardedDataParallel", "DeepSpeedEngine") for module in model.modules()):
            raise ValueError("the NaN watch supports DDP and FSDP2 (fully_shard), but neither FSDP1 nor DeepSpeed")
        self._model, self._scaler, self._save_weights = bare(model), scaler, save_weights
        self._folder = Path(folder).expanduser().absolute()
        self._names = {parameter: plain_name(name) for name, parameter in self._model.named_parameters()}
        if not self._names:
            raise ValueError(f"this {type(self._model).__name__} has no parameters to watch")
        self._is_sharded = any(map(is_sharded, self._names))
        self._ranks = Ranks(model, next(iter(self._names)).device)
        self._require_room()
        self._warned: set[str] = set()
        self._recorder = Recorder(model)
        self._recorder.attach(stack)

    def check(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        """Raise NonFiniteGradientError on every rank, or start the record of the next step."""
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # An overflow stays for ever in a gradient that no optimizer clears.
        parameters = stepped if self._scaler else self._names.keys() | stepped
        try:
            if self._ranks.any(suspicion(parameters, self._ranks.device)):
                self._judge(parameters, number)
            elif gap := self._recorder.gap:
                self._warn_once(f"The NaN watch will stop this run, but cannot name an origin or save a step: {gap}.")
            elif self._scaler is None and self._recorder.uses_float16:
                self._warn_once("The NaN watch sees float16 autocast: if the loop has a GradScaler, pass `scaler=`.")
        finally:
            self._recorder.forget()

    def _require_room(self) -> None:
        kept = weights.chosen(self._model, self._save_weights).values()
        size = sum(x.numel() * x.element_size() for x in kept) if self._ranks.rank == 0 else 0
        problem = None
        try:
            files.require_room(self._folder, size)
        except OSError as error:
            problem = f"the NaN watch cannot write to {os.fspath(self._folder)!r}: {error}"
        for rank, text in enumerate(self._ranks.gather(problem)):
            if text:
                raise OSError(self._on(rank) + text)

    def _judge(self, parameters: Iterable[Tensor], number: int) -> None:
        spoiled = {parameter for parameter in parameters if has_non_finite_gradient(parameter)}
        if not self._ranks.any(bool(spoiled)):
            return
        step = self._recorder.step()
        headline = f"Non-finite gradient at step {number}. The optimizer has not stepped."
        if self._scaler is not None:
            step.at_zero_scale = True
            if not self._ranks.any(self._fails(step)):
                if not self._ranks.any(self._scaler.get_scale() < LOWEST_SCALE):
                    return
                step.at_zero_scale = False
            headline += " Lowering the loss scale does not help."
        names = [name for parameter, name in self._names.items() if parameter in spoiled]
        raise self._error(
            step, number, headline, names + ["a parameter outside the model"] * (len(spoiled) - len(names))
        )

    def _fails(self, step: Step) -> bool:
        if step.gap or self._is_sharded:
            return False
        try:
            return replaying.fails(self._model, step)
        except Exception as error:  # The scaler skips the step, so the run is safe without an answer.
            self._warn_once(f"The NaN watch could not replay a step that overflowed: {type(error).__name__}.")
            return False

    def _error(self, step: Step, number: int, headline: str, spoiled: list[str]) -> NonFiniteGradientError:
        """Nothing in here may raise on one rank alone, or the others would wait for it."""
        stem = f"step-{number}-{self._ranks.gather(secrets.token_hex(4))[0]}"
        name = f"{stem}-rank{self._ranks.rank}" if self._ranks.count > 1 else stem
        path, weights_path = self._folder / f"{name}.safetensors", self._folder / f"{stem}-weights.safetensors"
        mine: dict[str, Any] = {"finding": None, "path": None, "spoiled": spoiled[:3], "count": len(spoiled)}
        notes = mine["notes"] = []

        def attempt(failure: str, action: Callable[[], Any]) -> bool:
            try:
                action()
            except Exception as error:
                notes.append(f"{failure}: {type(error).__name__}: {error}")
                return False
            return True

        def diagnose() -> None:
            if finding := replaying.diagnose(self._model, step):
                mine["finding"] = finding.to_dict()
                # The process may not survive writing a large model.
                _log.error("%sNon-finite gradient at step %d:\n%s", self._on(self._ranks.rank), number, finding)

        def save_weights() -> None:
            copies = weights.on_host(weights.chosen(self._model, self._save_weights), keep=self._ranks.rank == 0)
            if self._ranks.rank == 0:
                files.write(weights_path, files.WEIGHTS, {}, copies)

        if step.gap:
            notes.append(f"The step can be neither replayed nor saved: {step.gap}.")
        else:
            body = {"passes": step.passes, "trainable": step.trainable, "at_zero_scale": step.at_zero_scale}
            body["weights"] = None if self._save_weights == "none" else weights_path.name
            if attempt("The step was not saved", lambda: files.write(path, files.STEP, body, step.tensors)):
                mine["path"] = os.fspath(path)
            if not self._is_sharded:
                mine["replayed"] = attempt("The replay that names the origin failed", diagnose)
        if self._ranks.any(mine["path"] is not None) and self._save_weights != "none":
            attempt("The weights were not saved", save_weights)
        return self._summary(number, headline, self._ranks.gather(mine))

    def _summary(self, number: int, headline: str, reports: list[dict[str, Any]]) -> NonFiniteGradientError:
        rank = max(range(len(reports)), key=lambda it: [bool(reports[it][key]) for key in ("finding", "count", "path")])
        report, finding, lines = reports[rank], None, [headline]
        if report["finding"]:
            fields = {key: tuple(x) if isinstance(x, list) else x for key, x in report["finding"].items()}
            finding = Finding(**fields)
            lines += f"{self._on(rank)}{finding}".splitlines()
        else:
            names = ", ".join(report["spoiled"]) + ", ..." * (report["count"] > len(report["spoiled"]))
            lines.append(f"{self._on(rank)}Not finite in {report['count']} of the gradients: {names}")
            if self._is_sharded:
                lines.append("For the origin, replay each rank's file on the model loaded whole, in one process.")
            elif all(it.get("replayed") for it in reports):
                lines.append(
                    "A replay of the step was finite. Look at code that uses the weights outside the model's forward "
                    "(a penalty), that edits gradients (clipping, hooks), or that differs from run to run."
                )
        lines += [self._on(place) + note for place, it in enumerate(reports) for note in it["notes"]]
        path = report["path"] and Path(report["path"])
        if path:
            lines.append(f"To run the step again: attune.replay(model, {report['path']!r})")
        return NonFiniteGradientError("\n".join(map(printable, lines)), number, finding, path)

    def _on(self, rank: int) -> str:
        return f"[rank {rank}] " if self._ranks.count > 1 else ""

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
