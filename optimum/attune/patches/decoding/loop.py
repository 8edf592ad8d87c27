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

from ...models.recurrent.outputs import CACHE
from ...runtime import graphs
from ..static.steps import bucket, is_recurrent
from . import families
from .fingerprint import fingerprint
from .memory import KeysAndValues, State
from .recordings import SHELF, Recording, Shelf

MIN_STEPS = 4  # Recording costs about two ordinary steps.
MIN_SLOTS = 128
SLOTS_AHEAD = 256  # A generous max_new_tokens costs no memory until it is used.
_INPUTS = frozenset({CACHE, "state", "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"})


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    model_class: Any = type(model)
    shelf = vars(model).get(SHELF)
    if shelf is None or torch.compiler.is_compiling() or getattr(model, "_is_replica", False):
        return model_class.generate(model, *args, **kwargs)
    if not graphs.can_replay(model.device) or not families.has_stock_loop(model):
        shelf.clear()
        with graphs.working():
            return model_class.generate(model, *args, **kwargs)
    twin: Any = object.__new__(_with_our_loop(model_class))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_original", model)
    with graphs.working():
        return model_class.generate(twin, *args, **kwargs)


@functools.cache
def _with_our_loop(model_class: type) -> type:
    """`generate` looks its loop up on the class."""
    fields = {"__module__": model_class.__module__, "__slots__": ("_original",), "_sample": _sample}
    return type(model_class.__name__, (model_class,), {**fields, "__call__": _call_original})


def _call_original(twin: Any, /, *args: Any, **kwargs: Any) -> Any:
    return twin._original(*args, **kwargs)


def _sample(twin: Any, input_ids: Any, generation_config: GenerationConfig, **arguments: Any) -> Any:
    model, loop = twin._original, functools.partial(GenerationMixin._sample, generation_config=generation_config)
    shelf = vars(model).get(SHELF)
    if shelf is None or arguments.get("synced_gpus") or generation_config.is_assistant:
        return loop(model, input_ids, **arguments)
    stand_in: Any = _StandIn(model, shelf, generation_config.max_length)
    try:
        return loop(stand_in, input_ids, **arguments)
    finally:
        stand_in.finish(generation_config.return_dict_in_generate)


class _StandIn:
    """The model as one call's loop sees it. Any token that cannot be replayed takes the ordinary step."""

    def __init__(self, model: Any, shelf: Shelf, max_length: int) -> None:
        self._model, self._shelf, self._max_length = model, shelf, max_length
        self._recording: Recording | None = None
        self._cache: Any = None  # the loop's own, which is behind by `_steps` while a recording is in use
        self._steps = 0
        self._room: float = 0  # how many steps the recording can take
        self._has_given_up = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def prepare_inputs_for_generation(self, input_ids: Tensor, next_sequence_length: Any, **inputs: Any) -> Any:
        if self._recording is not None and self._steps < self._room:
            self._recording.step(input_ids[:, -1:])
            self._steps += 1
            return {}
        self._put_away(cache_is_needed=True)
        if not self._has_given_up and self._start(input_ids, inputs):
            return {}
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **inputs)

    def __call__(self, **inputs: Any) -> Any:
        return self._model(**inputs) if self._recording is None else self._recording.output

    def finish(self, returns_cache: bool) -> None:
        self._put_away(returns_cache or getattr(self._cache, "_is_user_defined", False))

    def _put_away(self, cache_is_needed: bool) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            is_kept = self._shelf.has_room_for(recording)
            if cache_is_needed:
                recording.memory.unload(self._cache, self._steps, copy=is_kept)
            if is_kept:
                self._shelf.keep(recording)

    def _start(self, input_ids: Tensor, inputs: dict[str, Any]) -> bool:
        """Take this token's step with a recording, if one is kept or can be made."""
        model, shelf = self._model, self._shelf
        self._has_given_up = True
        steps = self._max_length - input_ids.shape[1]
        given = {name for name, value in inputs.items() if value is not None}
        if steps < MIN_STEPS or not given <= _INPUTS or not inputs["use_cache"] or families.objection(model):
            return False
        self._cache = inputs.get(CACHE, inputs.get("state"))
        if (plan := self._plan(steps, inputs)) is None:
            return False
        shape, new_memory = plan
        current = fingerprint(model, model.device)
        recording = shelf.take(shape, current)
        if current is None or current == shelf.failed:
            return False
        if recording is not None:
            recording.memory.load(self._cache, inputs)
            recording.step(input_ids[:, -1:])
        else:
            with graphs.turn_to_capture() as is_alone:
                if not is_alone:
                    return False
                try:
                    recording = Recording(new_memory(), shape, current)
                    recording.memory.load(self._cache, inputs)
                    recording.record(model, input_ids[:, -1:])
                except Exception as error:  # The cache still holds what it did, so the ordinary step can follow.
                    self._report(error, current)
                    return False
        self._recording, self._steps, self._has_given_up = recording, 1, False
        return True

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
        shelf = self._shelf
        is_first = shelf.failed is None
        shelf.failed = () if isinstance(error, torch.OutOfMemoryError) else current
        if is_first:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            warnings.warn(
                f"generate goes on without a graph, since its decoding step could not be recorded ({cause}); "
                "attune.patch(model, graph_decoding=False) stops it from trying",
                RuntimeWarning,
                stacklevel=2,
            )
