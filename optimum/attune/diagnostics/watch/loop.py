"""The NaN watch for one's own training loop."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .guard import Guard
from .weights import Choice, require_choice


class NanWatch:
    """Inside this context, a step with a non-finite gradient raises NonFiniteGradientError and changes no weight.

    Args:
        model: The module that the loop calls, with its wrappers.
        optimizer: Its `step` is what checks the gradients. Of several, the one that steps first.
        folder: Where the failing step is saved. It is made and tested on entering.
        scaler: The loop's GradScaler, if it has one.
        save_weights: "all", "trainable" or "none".
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        folder: str | os.PathLike[str] = "nan-replays",
        *,
        scaler: torch.amp.GradScaler | None = None,
        save_weights: Choice = "all",
    ) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
            given = f"a {type(model).__name__} and a {type(optimizer).__name__}"
            raise TypeError(f"NanWatch takes a torch.nn.Module and a torch.optim.Optimizer, not {given}")
        require_choice(save_weights)
        self._model, self._folder, self._save_weights = model, folder, save_weights
        self._scaler = active_scaler(optimizer, scaler)
        # Accelerate's wrapper has no hooks of its own.
        self._optimizer = optimizer.optimizer if hasattr(optimizer, "gradient_state") else optimizer  # type: ignore[attr-defined]
        self._numbers = itertools.count(1)
        self._stack: contextlib.ExitStack | None = None
        self._is_checked = False

    def __enter__(self) -> "NanWatch":
        if self._stack is not None:
            raise RuntimeError("this NanWatch is already watching")
        with contextlib.ExitStack() as stack:
            self._guard = Guard(self._model, self._scaler, self._folder, self._save_weights, stack)
            stack.enter_context(self._optimizer.register_step_pre_hook(self._before_step))
            if self._scaler is not None:
                self._wrap_step(self._scaler, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        if self._stack is not None:
            self._stack.close()
        self._stack = None

    def _check(self) -> None:
        self._guard.check(self._optimizer, next(self._numbers))

    @torch.compiler.disable
    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_checked:
            return None
        if hasattr(optimizer, "found_inf"):
            raise ValueError("a GradScaler steps this optimizer: pass it to NanWatch as `scaler=`")
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._checking(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._checking(args[1]), *args[2:]), kwargs
        return self._check()

    def _checking(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def checked() -> Any:
            loss = closure()
            self._check()
            return loss

        return checked

    def _wrap_step(self, scaler: Any, stack: contextlib.ExitStack) -> None:
        """A scaler has no hooks, and on an overflow it never calls the optimizer."""
        original = scaler.step

        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            if optimizer is self._optimizer:
                self._check()
            self._is_checked = True
            try:
                return original(optimizer, *args, **kwargs)
            finally:
                self._is_checked = False

        if "step" in vars(scaler):
            stack.callback(setattr, scaler, "step", original)
        else:
            stack.callback(delattr, scaler, "step")
        scaler.step = step


def active_scaler(optimizer: object, given: torch.amp.GradScaler | None = None) -> torch.amp.GradScaler | None:
    """The given scaler or that of Accelerate's optimizer, if it is enabled."""
    scaler = given or getattr(optimizer, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
