"""Stops a training run at its first non-finite gradient, and saves that step for replay."""

from .callback import NanWatchCallback
from .loop import NanWatch
from .replaying import replay
from .stop import NonFiniteGradientError

__all__ = ["NanWatch", "NanWatchCallback", "NonFiniteGradientError", "replay"]
