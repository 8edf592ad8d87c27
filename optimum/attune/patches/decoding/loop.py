"""`generate`, with transformers' own loop for greedy search and sampling run on a stand-in for the model.

The loop's work on one token's logits is queued while the device is still busy with the replay that makes them.
"""

import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from ... import _compat
from ..._pickles import stored_as
from ...models.recurrent.outputs import CACHE
from ...runtime import graphs
from ...runtime.caches import KeysAndValues, State
from ...runtime.graph_cache import GraphCache, Recording
from ..generation import Loop, mode_of
from ..state import STATE, Wrapper
from ..static.steps import bucket, is_recurrent
from . import families
from .fingerprint import fingerprint

GRAPHS = "graphs"
_SAMPLING = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
MIN_STEPS = 4  # Recording costs about two ordinary steps.
MIN_SLOTS = 128
SLOTS_AHEAD = 256  # A generous max_new_tokens costs no memory until it is used.
_TOO_SHORT, _FAILED = "too few tokens are left to gain from a recording", "its step could not be recorded"
_INPUTS = frozenset({CACHE, "state", "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"})


@stored_as("replayed generate")
def generate(stock: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or getattr(model, _compat.IS_REPLICA, False):
        return stock(model, *args, **kwargs)
    state = vars(model)[STATE]
    if not graphs.can_replay(model.device) or not families.has_stock_loop(model):
        state.caches.pop(GRAPHS, None)
        state.counters.missed("decoding", "its device or stream replays no graph, or it has a loop of its own")
    elif mode_of(model, args, kwargs) in _SAMPLING:
        kwargs["custom_generate"] = Loop(_sample)
    else:
        state.counters.missed("decoding", "the call asks for neither greedy search nor sampling")
    with graphs.working():
        return stock(model, *args, **kwargs)


def _sample(model: Any, input_ids: Any, generation_config: GenerationConfig, **arguments: Any) -> Any:
    loop = functools.partial(GenerationMixin._sample, generation_config=generation_config)
    if arguments.get("synced_gpus") or generation_config.is_assistant:
        return loop(model, input_ids, **arguments)
    stand_in: Any = _StandIn(model, generation_config.max_length)
    try:
        return loop(stand_in, input_ids, **arguments)
    finally:
        stand_in.finish(generation_config.return_dict_in_generate)


class _StandIn:
    """The model as one call's loop sees it. Any token that cannot be replayed takes the ordinary step."""

    def __init__(self, model: Any, max_length: int) -> None:
        self._model, self._state, self._max_length = model, vars(model)[STATE], max_length
        self._graphs = self._state.caches.setdefault(GRAPHS, GraphCache())
        self._recording: Recording | None = None
        self._cache: Any = None  # the loop's own, which is behind by `_steps` while a recording is in use
        self._steps = 0
        self._room: float = 0  # how many steps the recording can take
        self._reason: str | None = None  # why the rest of the call takes ordinary steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def prepare_inputs_for_generation(self, input_ids: Tensor, next_sequence_length: Any, **inputs: Any) -> Any:
        if self._recording is not None and self._steps < self._room:
            self._recording.step(input_ids[:, -1:])
            self._steps += 1
            return {}
        self._put_away(cache_is_needed=True)
        self._reason = self._reason or self._start(input_ids, inputs)
        if self._reason is None:
            return {}
        self._state.counters.skipped("decoding", self._reason)
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **inputs)

    def __call__(self, **inputs: Any) -> Any:
        return self._model(**inputs) if self._recording is None else self._recording.output

    def finish(self, returns_cache: bool) -> None:
        if self._reason not in (None, _TOO_SHORT) and "decoding" in self._state.counters.awaited:
            self._state.counters.missed("decoding", self._reason)  # type: ignore[arg-type]
        self._put_away(returns_cache or getattr(self._cache, "_is_user_defined", False))

    def _put_away(self, cache_is_needed: bool) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            self._state.counters.took("decoding", self._steps)
            is_kept = self._graphs.has_room_for(recording)
            if cache_is_needed:
                recording.memory.unload(self._cache, self._steps, copy=is_kept)
            if is_kept:
                self._graphs.keep(recording)

    def _start(self, input_ids: Tensor, inputs: dict[str, Any]) -> str | None:
        """Take this token's step with a recording, or say why none is kept and none can be made."""
        model, kept = self._model, self._graphs
        steps = self._max_length - input_ids.shape[1]
        if steps < MIN_STEPS:
            return _TOO_SHORT
        if others := {name for name, value in inputs.items() if value is not None} - _INPUTS:
            return f"the call has {', '.join(sorted(others))}"
        if reason := families.unsupported_reason(model):
            return reason
        self._cache = inputs.get(CACHE, inputs.get("state"))
        if not inputs["use_cache"] or (plan := self._plan(steps, inputs)) is None:
            return "the call has no cache of the ordinary kind, or its rotary frequencies are about to change"
        shape, new_memory = plan
        current = fingerprint(model, model.device)
        recording = kept.take(shape, current)
        if isinstance(current, str) or current == kept.failed:
            return current if isinstance(current, str) else _FAILED
        if recording is not None:
            recording.memory.load(self._cache, inputs)
            recording.step(input_ids[:, -1:])
        else:
            with graphs.turn_to_capture() as is_alone:
                if not is_alone:
                    return "another thread was generating"
                try:
                    recording = Recording(new_memory(), shape, current)
                    recording.memory.load(self._cache, inputs)
                    with families.fixed_frequencies(model):
                        recording.record(model, input_ids[:, -1:])
                except Exception as error:  # The cache still holds what it did, so the ordinary step can follow.
                    self._report(error, current)
                    return _FAILED
        self._recording, self._steps = recording, 1
        return None

    def _plan(self, steps: int, inputs: dict[str, Any]) -> tuple[Any, Any] | None:
        """What tells this call's recording from others, and what makes its memory. It also sets `_room`."""
        model, cache = self._model, self._cache
        if cache is None:
            return None
        if is_recurrent(model):
            self._room = math.inf
            return State.shape(cache), functools.partial(State, cache)
        windows = families.windows(model.config)
        if not KeysAndValues.takes(inputs, windows):
            return None
        length = cache.get_seq_length()
        capacity = bucket(max(length + min(steps, SLOTS_AHEAD), MIN_SLOTS))
        self._room = capacity - length
        if all(window is not None and window <= capacity for window in windows):
            capacity, self._room = max(filter(None, windows)), math.inf
        if (limit := families.length_limit(model)) < math.inf:
            self._room = min(self._room, limit - max(length, int(inputs["position_ids"].max())))
        if self._room < MIN_STEPS:
            return None
        return KeysAndValues.shape(cache, capacity), functools.partial(KeysAndValues, cache, windows, capacity)

    def _report(self, error: Exception, current: object) -> None:
        """A smaller batch may fit, so running out of memory does not stop later calls from trying."""
        kept = self._graphs
        is_first = kept.failed is None
        kept.failed = () if isinstance(error, torch.OutOfMemoryError) else current
        if is_first:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(
                f"generate goes on without a graph, since its decoding step could not be recorded ({cause}); "
                "attune.patch(model, graph_decoding=False) stops it from trying",
                RuntimeWarning,
                stacklevel=2,
            )
