"""One call of `generate`, as the model's decoder sees it. All code around the decoder still runs for every token."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import Cache, GenerationConfig
from transformers.utils import ModelOutput

from ..._pickles import stored_as
from ...models.recurrent.cache import RecurrentCache
from ...runtime import graphs
from ...runtime.batch import KEYWORD
from ...runtime.graph_cache import GraphCache, Recording
from ..calls import by_name
from ..fingerprint import fingerprint
from ..rwkv4.model import HeadInputs
from ..state import STATE, Wrapper
from . import rotary
from .plan import CACHES, MIN_STEPS, TOO_SHORT, Plan, plan_for, signature, tokens_of, varying
from .prompt import run_prompt

GRAPHS = "graphs"
MOST_TRIALS = 3  # In half precision, a near tie may send one token to another expert.
_CHECKING = "the token is spent on checking a new recording"
_sessions: dict[tuple[int, int], "Session"] = {}  # by thread and decoder


@stored_as("decoder")
def decoder_forward(forward: Wrapper, decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _sessions:
        session = _sessions.get((threading.get_ident(), id(decoder)))
        if session is not None and not session.is_over and (inputs := by_name(decoder, args, kwargs)) is not None:
            return session(functools.partial(forward, decoder), inputs)
    return forward(decoder, *args, **kwargs)


class Session:
    """Any token that cannot be replayed takes the ordinary step."""

    def __init__(
        self, model: Any, decoder: Any, config: GenerationConfig, steps: int | None, mask: Any, is_unwatched: bool,
        chunks: int = 1,
    ) -> None:  # fmt: skip
        """Without a number of `steps` to replay, it serves the prompt alone. That comes in `chunks` calls."""
        self.recording: Recording | None = None  # the one whose memory stands in for the cache
        self._model, self._decoder, self._state = model, decoder, vars(model)[STATE]
        self._graphs: GraphCache = self._state.caches.setdefault(GRAPHS, GraphCache())
        self._config, self._mask, self._is_unwatched = config, mask, is_unwatched
        self._steps_left, self._chunks_left = steps or 0, chunks - 1
        self._replays = steps is not None
        self._cache: Any = ...  # what the last call returned; a call with another, as guidance makes, is passed by
        self._room: float = 0  # how many more steps the recording can take
        self._on_trial: Recording | None = None
        self._trials = 0
        self._reason: str | None = None  # why the rest of the call takes ordinary steps

    @property
    def is_over(self) -> bool:
        return not self._replays and self._cache is not ...

    @contextlib.contextmanager
    def open(self) -> Iterator["Session"]:
        key = threading.get_ident(), id(self._decoder)
        outer, _sessions[key] = _sessions.get(key), self
        try:
            yield self
        finally:
            _sessions.pop(key) if outer is None else _sessions.update({key: outer})
            if self._reason not in (None, TOO_SHORT) and "decoding" in self._state.counters.awaited:
                self._state.counters.missed("decoding", self._reason)
            if self._on_trial is not None and self._on_trial.is_checked:
                self._graphs.keep(self._on_trial)
            self._put_away(self._config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False))

    def __call__(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        name = next((it for it in CACHES if inputs.get(it) is not None), "")
        cache = inputs.get(name)
        cache = cache.state if type(cache) is HeadInputs else cache
        if self._cache is ...:
            return self._noted(run_prompt(forward, self._model, self._decoder, inputs, name, self._is_unwatched))
        is_reordered = self._config.num_beams > 1 and self._config.guidance_scale in (None, 1)
        if cache is None or (cache is not self._cache and (isinstance(cache, Cache) or not is_reordered)):
            if self._cache is None:
                self._reason = "the call has no cache of an ordinary kind"
                self._state.counters.skipped("decoding", self._reason)
            return forward(**inputs)

        # A replay takes its token for a real one, but a chunk of the prompt may be one token of padding.
        if self._chunks_left > 0 or tokens_of(inputs).shape[1] != 1:
            self._chunks_left -= 1
            self._put_away(cache_is_needed=True)
            return self._noted(forward(**inputs))

        self._steps_left -= 1
        inputs.pop(KEYWORD, None)  # One token has no padding to skip.
        if self.recording is None or not self._room or signature(inputs, name) != self.recording.shape[1]:  # type: ignore[index]
            self._put_away(cache_is_needed=True)
            if self._reason is not None or (output := self._start(forward, inputs, name, cache)) is None:
                self._state.counters.skipped("decoding", self._reason)
                return self._noted(forward(**inputs))
            if self.recording is None:
                self._state.counters.skipped("decoding", self._reason or _CHECKING)
                return self._noted(output)
        self._room -= 1
        self._state.counters.took("decoding")
        self._cache = self.recording.memory.next_token(cache)
        kind, hidden, cache_name = self.recording.output
        return kind(**{hidden: self.recording.step(inputs).clone(), cache_name: self._cache})

    def _noted(self, output: Any) -> Any:
        parts = output.values() if isinstance(output, ModelOutput) else ()
        self._cache = next((it for it in parts if isinstance(it, (Cache, RecurrentCache, list))), None)
        return output

    def _put_away(self, cache_is_needed: bool) -> None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.memory.unload(self._cache, cache_is_needed)
            self._graphs.keep(recording)

    def _start(self, forward: Callable[..., Any], inputs: dict[str, Any], name: str, cache: Any) -> Any:
        """Take up a recording, or else take the ordinary step beside a new one's. None if neither can be done."""
        on_trial, self._on_trial = self._on_trial, None
        capacity = None if on_trial is None else on_trial.memory.layout.capacity
        plan = plan_for(self._decoder, inputs, name, cache, self._mask, self._steps_left + 1, capacity)
        current = plan if isinstance(plan, str) else fingerprint(self._decoder, plan.tokens.device)
        if isinstance(plan, str) or isinstance(current, str):
            self._reason = str(current)
            if not isinstance(plan, str):
                self._graphs.clear()
            return None
        shape, call = (plan.layout, signature(inputs, name)), (current, type(cache), plan.layout[2:4], sorted(inputs))
        is_same = on_trial is not None and (on_trial.shape, on_trial.fingerprint) == (shape, current)
        if on_trial is not None and not on_trial.is_checked:
            if not is_same:
                return self._give_up(call, "its inputs or its attributes change from token to token")
            return self._check(forward, inputs, plan, cache, on_trial, call)
        with_padding = plan.layout._replace(is_shifted=True), shape[1]  # serves a batch without any too
        kept = on_trial if is_same else self._graphs.take(shape, current) or self._graphs.take(with_padding, current)
        if kept is not None:
            kept.memory.load(cache, plan.real, inputs)
            kept.memory.lend(cache)
            self.recording, self._room = kept, plan.room
            return kept
        if self._graphs.failure[0] == call or min(self._steps_left + 1, plan.room) < MIN_STEPS:
            self._reason = self._graphs.failure[1] if self._graphs.failure[0] == call else TOO_SHORT
            return None
        try:
            memory = plan.kind(cache, plan.layout, inputs, plan.tokens)
            memory.load(cache, plan.real, inputs)
        except torch.OutOfMemoryError as error:
            return self._report(call, error)
        output = forward(**inputs)
        self._record(forward, name, Recording(memory, shape, current, varying(inputs, name, memory)), output, call)
        return output

    def _record(self, forward: Callable[..., Any], name: str, recording: Recording, output: Any, call: object) -> None:
        fields = [field for field, it in output.items() if it != ()] if isinstance(output, ModelOutput) else []
        if len(fields) != 2 or self._noted(output) is None or self._cache is not output[fields[1]]:
            return self._give_up(call, "its decoder returns more than a hidden state and a cache")
        recording.output, record = (type(output), *fields), None  # type: ignore[assignment]
        with graphs.turn_to_capture() as is_alone:
            if not is_alone:
                self._reason = "another thread was generating"
                return None
            try:
                with rotary.fixed_frequencies(self._decoder), self._own_dropout(output[0].device):
                    record = recording.warm_up(forward, name)
                    record()
            except Exception as error:
                if record is None and not isinstance(error, torch.OutOfMemoryError):
                    return self._give_up(
                        call, f"its step does not run on a cache with fixed slots ({graphs.cause_of(error)})"
                    )
                return self._report(call, error)
        self._on_trial, self._trials = recording, 0
        return None

    def _check(
        self, forward: Callable[..., Any], inputs: dict[str, Any], plan: Plan, cache: Any, recording: Recording,
        call: object,
    ) -> Any:  # fmt: skip
        """A value that the recording has frozen shows here, one token later."""
        recording.memory.load(cache, plan.real, inputs)
        with self._own_dropout(plan.tokens.device):
            replayed = recording.step(inputs)
        output = forward(**inputs)
        self._trials += 1
        if graphs.are_close([replayed], [output[0]]):
            recording.is_checked = True
        if recording.is_checked or self._trials < MOST_TRIALS:
            self._on_trial = recording
        else:
            self._give_up(call, "a replay does not give the ordinary step's result")
        return output

    def _own_dropout(self, device: torch.device) -> Any:
        return graphs.forked_generator(device) if self._decoder.training else contextlib.nullcontext()

    def _give_up(self, call: object, reason: str) -> None:
        self._reason, self._graphs.failure = reason, (call, reason)

    def _report(self, call: object, error: Exception) -> None:
        """A smaller batch may fit, so running out of memory does not stop later calls from trying."""
        reason = f"its decoding step could not be recorded ({graphs.cause_of(error)})"
        self._give_up(None if isinstance(error, torch.OutOfMemoryError) else call, reason)
        if not self._graphs.has_warned:
            self._graphs.has_warned = True
            remedy = "attune.patch(model, graph_decoding=False) stops it from trying"
            warnings.warn(f"generate goes on without a graph, since {reason}; {remedy}", RuntimeWarning, stacklevel=2)
