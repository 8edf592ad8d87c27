"""The NaN watch for transformers' Trainer."""

import contextlib
import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from .guard import Guard
from .loop import active_scaler
from .stop import NonFiniteGradientError
from .weights import Choice, require_choice

# Trainer leaves names that start with "_" out of what it pushes to the Hub, and a replay holds training data.
_FOLDER = "_nan-replays"


class NanWatchCallback(TrainerCallback):
    """Makes `Trainer.train` raise NonFiniteGradientError at the first non-finite gradient, before any weight changes.

    Args:
        folder: Where the failing step is saved. By default `_nan-replays` in the Trainer's `output_dir`.
        save_weights: "all", "trainable" or "none".
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, save_weights: Choice = "all") -> None:
        require_choice(save_weights)
        self._folder, self._save_weights = folder, save_weights
        self._stack = contextlib.ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stack.close()  # A run that raised never ended.
        if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise ValueError("the NaN watch does not support DeepSpeed, which steps during the backward pass")
        if "lomo" in args.optim or "layerwise" in args.optim:
            raise ValueError("the NaN watch does not support LOMO and layerwise optimizers, which step during backward")
        folder = Path(args.output_dir, _FOLDER) if self._folder is None else self._folder
        scaler = active_scaler(kwargs["optimizer"])
        self._guard = Guard(kwargs["model"], scaler, folder, self._save_weights, self._stack)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            self._guard.check(kwargs["optimizer"], state.global_step + 1)
        except NonFiniteGradientError:
            self._stack.close()
            raise

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stack.close()
