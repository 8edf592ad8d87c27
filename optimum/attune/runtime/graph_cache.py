"""A recorded decoding step with the tensors that it works on, and the few that a model keeps between calls."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from . import graphs
from .caches import KeysAndValues, State

MAX_KEPT = 4
MAX_KEPT_BYTES = 2**28


class Recording:
    output: CausalLMOutput
    replay: Callable[[], None]

    def __init__(self, memory: KeysAndValues | State, shape: Hashable, fingerprint: object) -> None:
        self.memory, self.shape, self.fingerprint = memory, shape, fingerprint

    def record(self, model: Any, tokens: Tensor) -> None:
        """Take one step, and record the next."""
        self.tokens = tokens.to(model.device, copy=True, memory_format=torch.contiguous_format)
        logits: Any = self.memory.step(model, self.tokens)
        self.replay = graphs.capture(lambda: logits.copy_(self.memory.step(model, self.tokens)), model.device)
        self.output = CausalLMOutput(logits=logits)
        self.bytes = logits.nbytes + sum(x.nbytes for x in self.memory.tensors())

    def step(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.replay()


class GraphCache:
    """A recording leaves it while a call uses it, so no two calls share one."""

    __slots__ = ("_lock", "failed", "kept")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.kept: list[Recording] = []  # the last used is last
        self.failed: object = None  # the fingerprint under which a capture last failed

    def take(self, shape: Hashable, fingerprint: object) -> Recording | None:
        """Those that were made of another state of the model are freed."""
        with self._lock:
            self.kept = [it for it in self.kept if it.fingerprint == fingerprint]
            found = next((it for it in self.kept if it.shape == shape), None)
            self.kept = [it for it in self.kept if it is not found]
        return found

    def keep(self, recording: Recording) -> None:
        with self._lock:
            self.kept = [*self.kept, recording][-MAX_KEPT:]
            while sum(it.bytes for it in self.kept) > MAX_KEPT_BYTES:
                del self.kept[0]

    def has_room_for(self, recording: Recording) -> bool:
        return recording.bytes <= MAX_KEPT_BYTES

    def clear(self) -> None:
        with self._lock:
            self.kept = []
