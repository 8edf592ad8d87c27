"""Which recordings of its layers a model keeps, and when it makes another."""

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import devices
from . import graphs
from .stack_graphs import Claim, Lane, StackCall, StackRecording, agrees, ordinary_results

ORDINARY_CALLS = 2  # A model that is called once or twice gains nothing from a recording.
MEMORY_SHARE = 1 / 4  # of the device's, for all the lanes of one variant
MOST_LANES = 2  # forward passes that wait for their backward pass
MOST_RECORDINGS = 48  # in a lane
MOST_VARIANTS = 4
MOST_IDLE_CALLS = 256
PATIENCE = 0.5  # rows' worth of riders for each recorded size, after which a closer one is recorded


class Sizes(NamedTuple):
    tokens: int  # of the row
    whole: int  # of its sequences, with a copy of a shared prefix for each
    sequences: int


class Variant:
    """The recordings of a model in one state, such as training, evaluation, or with its adapters off."""

    NEW = "it is too early to tell whether such calls recur"

    def __init__(self, fingerprint: object) -> None:
        self.fingerprint, self.last_call, self.calls = fingerprint, 0, 0
        self.reason: str | None = self.NEW  # why its calls take the ordinary path
        self.facts: dict[str, Any] = {}  # its caller's
        self.lanes: list[Lane] = []
        self._sizes: set[Sizes] = set()
        self._riders = 0.0
        self._checked: dict[Hashable, tuple[int, float]] = {}  # by kind of call: bytes of gradients, and for a token

    def sizes_for(self, ideal: Sizes, repeats: int) -> Sizes:
        """A recording costs several steps. So a larger one serves, until the riders that this takes have added up."""
        fitting = [
            it
            for it in self._sizes
            if it.tokens >= ideal.tokens and it.sequences >= ideal.sequences
            if it.whole >= it.tokens + repeats and (repeats or it.whole == it.tokens)
        ]
        if fitting:
            self._riders += min(fitting).tokens / ideal.tokens - 1
            is_early = self._riders < PATIENCE * len(self._sizes)  # Each further size saves less.
            if is_early or min(fitting).tokens == ideal.tokens or len(self._sizes) >= MOST_RECORDINGS:
                return min(fitting)
        if all(it.tokens < ideal.tokens for it in self.lanes):
            self._sizes.clear()
        self._sizes.add(ideal)
        self._riders = 0.0
        return ideal

    def replay(self, call: StackCall, kind: Hashable, counts: Counter[Any], is_random: bool) -> Sequence[Tensor] | str:
        """The call's results, or why it must take the ordinary path. Calls of one `kind` differ only in their sizes."""
        key = kind, *[(it.shape, it.dtype) for it in call.tensors]
        with graphs.working():
            claim = next(filter(None, (it.claim() for it in self.lanes)), None)
            if claim is None or key not in claim.lane.recordings:
                if claim is None and len(self.lanes) >= MOST_LANES:
                    return "earlier calls still wait for their backward pass"
                with graphs.turn_to_capture() as is_alone:
                    if not is_alone:
                        return "another thread is at work"
                    held, claim = [claim], None  # So that a lane that is too small can be freed.
                    if isinstance(found := self._record(call, key, held, counts, is_random), str):
                        return found
                    claim = found
            recording = claim.lane.recordings[key]
            counts.update(recording.counts)
            return recording(call, claim)

    def _record(self, call: StackCall, key: Any, held: list[Any], counts: Counter[Any], is_random: bool) -> Claim | str:
        claim, tokens, device = held.pop(), call.tensors[0].shape[:2].numel(), call.tensors[0].device
        if claim is not None and len(claim.lane.recordings) >= MOST_RECORDINGS:
            return "its batches come in too many sizes"
        try:
            expected, before = None, counts.copy()
            if key[0] not in self._checked:
                expected, kept = ordinary_results(call)
                counts.subtract(counts - before)
                self._checked[key[0]] = sum(it.nbytes for it in expected.gradients if it is not None), kept / tokens
            gradients, bytes_a_token = self._checked[key[0]]
            if claim is None or claim.lane.tokens < tokens:
                others = [it for it in self.lanes if claim is None or it is not claim.lane]
                if not _fits(tokens, others, gradients, bytes_a_token, device):
                    self._checked.pop(key[0]) if expected is not None else None
                    return self._stop_if_empty("its activations would take too much of the device's memory")
                self.lanes, claim = others, None
                graphs.free_unused_memory(device)
                self.lanes.append(lane := Lane(tokens, device))
                claim = lane.claim()
            drawn = torch.get_rng_state()
            recording = StackRecording(call, claim.lane, counts)
            if is_random and not torch.equal(drawn, torch.get_rng_state()):
                return self._stop("it draws random numbers on the host")
            if expected is not None and not agrees(recording, call, expected):
                return self._stop("a replay does not give the ordinary path's results")
        except Exception as error:
            return self._stop(f"it could not be recorded ({graphs.cause_of(error)})")
        claim.lane.recordings[key] = recording
        return claim

    def _stop(self, reason: str) -> str:
        self.reason, self.lanes = reason, []
        return reason

    def _stop_if_empty(self, reason: str) -> str:
        return reason if self.lanes else self._stop(reason)


def _fits(tokens: int, others: list[Lane], gradients: int, bytes_a_token: float, device: torch.device) -> bool:
    """A lane holds the activations and the gradients, which are then copied out."""
    sizes = [it * bytes_a_token + 2 * gradients for it in (tokens, *(lane.tokens for lane in others))]
    total = devices.memory_of(device)
    return not total or (sum(sizes) <= MEMORY_SHARE * total and 2 * sizes[0] <= graphs.available(device))


class StackStore:
    def __init__(self) -> None:
        self.variants: list[Variant] = []  # the last used is first
        self._calls, self._lock = 0, threading.Lock()

    def variant(self, fingerprint: object) -> Variant:
        with self._lock:
            self._calls += 1
            found = next((it for it in self.variants if it.fingerprint == fingerprint), None) or Variant(fingerprint)
            found.last_call, found.calls = self._calls, found.calls + 1
            if found.reason is Variant.NEW and found.calls > ORDINARY_CALLS:
                found.reason = None
            others = [it for it in self.variants if it is not found and self._calls - it.last_call < MOST_IDLE_CALLS]
            self.variants = [found, *others[: MOST_VARIANTS - 1]]
        return found
