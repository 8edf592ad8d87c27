"""The contract between an operation and the backends that compute it."""

from typing import NamedTuple

import torch


class BackendError(ValueError):
    """A backend is unknown, or cannot run the call that it was asked for."""


class Call(NamedTuple):
    """What a backend may know about a call when it is chosen.

    It holds no lengths or batch sizes, so that a whole run needs few decisions. Fields may be added at the end.
    """

    operation: str
    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: frozenset[str] = frozenset()


class Backend:
    """One way to compute operations. A subclass defines a method for each one it has, named as in `attune.ops`.

    Such a method gets checked arguments with their defaults filled in: tensors by position, options by keyword.
    """

    name: str

    def reasons(self, call: Call) -> list[str]:
        """Why this backend cannot run `call`; empty if it can. The answer is cached."""
        return []

    def priority(self, call: Call) -> int | None:
        """The highest priority among the able backends is chosen. None means that this one runs only by name."""
        return 100


def wrong_device(call: Call, device_type: str) -> list[str]:
    """The reason of a backend that runs on one type of device only."""
    if call.device.type == device_type:
        return []
    return [f"needs {device_type} tensors, got {call.device.type}"]
