"""Judges each step's gradients: sound, a scaler's routine overflow, or a fault."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from . import replaying, weights
from .finite import has_non_finite_gradient, suspicion
from .ranks import Ranks
from .recorder import Recorder
from .step import Step
from .stop import Stop
from .wrappers import bare, plain_name

# float16's smallest normal number. Gradients that overflow at a loss scale below it are not merely large.
LOWEST_SCALE = 2.0**-14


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
        self._model, self._scaler = bare(model), scaler
        self._names: dict[Tensor, str] = {it: plain_name(name) for name, it in self._model.named_parameters()}
        if not self._names:
            raise ValueError(f"this {type(self._model).__name__} has no parameters to watch")
        self._ranks = Ranks(model, next(iter(self._names)).device)
        self._stop = Stop(self._model, self._ranks, Path(folder).expanduser().absolute(), save_weights)
        self._stop.require_room()
        self._warned: set[str] = set()
        self._recorder = Recorder(model)
        self._recorder.attach(stack)

    def check(self, optimizer: torch.optim.Optimizer, number: int) -> None:
        """Raise NonFiniteGradientError on every rank, or start the record of the next step."""
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # An overflow stays for ever in a gradient that no optimizer clears.
        parameters = stepped if self._scaler else dict.fromkeys([*self._names, *stepped])
        try:
            if self._ranks.any(suspicion(parameters, self._ranks.device)):
                self._judge(parameters, number)
            elif gap := self._recorder.gap:
                self._warn_once(f"The NaN watch checks gradients, but cannot name an origin or save a step: {gap}.")
            elif self._scaler is None and self._recorder.uses_float16:
                self._warn_once("The NaN watch sees float16 autocast: if the loop has a GradScaler, pass `scaler=`.")
        finally:
            self._recorder.forget()

    def _judge(self, parameters: Iterable[Tensor], number: int) -> None:
        spoiled = [self._names.get(x, "(outside the model)") for x in parameters if has_non_finite_gradient(x)]
        if not self._ranks.any(bool(spoiled)):
            return
        step = self._recorder.step()
        if self._scaler is not None:
            step.at_zero_scale = self._fails_at_zero_scale(step)
            if not step.at_zero_scale and not self._ranks.any(self._scaler.get_scale() < LOWEST_SCALE):
                return
        raise self._stop.error(step, number, spoiled, despite_scale=self._scaler is not None)

    def _fails_at_zero_scale(self, step: Step) -> bool:
        fails = False
        if not self._ranks.any(step.gap is not None):
            try:
                fails = replaying.fails(self._model, dataclasses.replace(step, at_zero_scale=True))
            except Exception as error:  # The scaler skips the step, so the run is safe without an answer.
                self._warn_once(f"The NaN watch could not replay a step that overflowed: {type(error).__name__}.")
        return self._ranks.any(fails)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
