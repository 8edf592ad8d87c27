"""A recorded decoding step with the tensors that it works on, and the few that a model keeps between calls."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..backends import devices
from . import graphs

MAX_KEPT = 4
KEPT_BYTES = 2**28
KEPT_SHARE = 1 / 32  # of the device's memory, if that is more


class Recording:
    """Of a decoder's call on one token of each row."""

    replay: Callable[[], None]
    is_checked = False
    output: tuple[type, str, str]  # its class, and the names of its hidden state and its cache

    def __init__(self, memory: Any, shape: Hashable, fingerprint: object, inputs: dict[str, Any]) -> None:
        self.memory, self.shape, self.fingerprint = memory, shape, fingerprint
        self._tensors = {
            name: it.clone(memory_format=torch.contiguous_format)
            for name, it in inputs.items()
            if isinstance(it, Tensor)
        }
        self._inputs = inputs | self._tensors

    def warm_up(self, forward: Callable[..., Any], cache_name: str) -> Callable[[], Any]:
        """Run the step, which loads its kernels. The function that is returned records it."""

        def run() -> Tensor:
            return self.memory.step(forward, cache_name, self._inputs)[0]

        def record() -> None:
            self.replay = graphs.capture(lambda: hidden.copy_(run()), hidden.device)

        hidden = self.hidden = run().clone()
        self.bytes = sum(x.nbytes for x in self.memory.tensors())
        return record

    def step(self, inputs: dict[str, Any]) -> Tensor:
        """The result is overwritten by the next."""
        for name, it in self._tensors.items():
            it.copy_(inputs[name])
        self.replay()
        return self.hidden


class GraphCache:
    """A recording leaves it while a call uses it, so no two calls share one."""

    __slots__ = ("_lock", "failure", "has_warned", "kept")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.kept: list[Recording] = []  # the last used is last
        self.failure: tuple[object, str] = None, ""  # the kind of call that last failed, and why
        self.has_warned = False

    def take(self, shape: Hashable, fingerprint: object) -> Recording | None:
        """Those that were made of another state of the model are freed."""
        with self._lock:
            self.kept = [it for it in self.kept if it.fingerprint == fingerprint]
            found = next((it for it in self.kept if it.shape == shape), None)
            self.kept = [it for it in self.kept if it is not found]
        return found

    def keep(self, recording: Recording) -> None:
        limit = max(KEPT_BYTES, KEPT_SHARE * devices.memory_of(recording.hidden.device))
        with self._lock:
            self.kept = [*self.kept, recording][-MAX_KEPT:] if recording.bytes <= limit else self.kept
            while sum(it.bytes for it in self.kept) > limit:
                del self.kept[0]

    def clear(self) -> None:
        with self._lock:
            self.kept = []
