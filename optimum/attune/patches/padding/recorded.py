"""Replays a base model's pass over a packed row, where the host would take longer over it than the device."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _compat
from ...backends.registry import requested_name, use_backend
from ...families import family_of
from ...runtime import graphs
from ...runtime.batch import Batch
from ...runtime.packing import CollectingCache
from ...runtime.sharing import Sharing
from ...runtime.stack_graphs import StackCall
from ...runtime.stack_store import Sizes, StackStore, Variant
from ..calls import CONSTANTS
from ..configs import as_in_a_call
from ..fingerprint import fingerprint, places_of
from ..layers.projection import adapted
from ..snapshot import remembered
from ..state import State, Wrapper
from .packed import follows_last_position, is_checkpointed, makes_cache
from .prefixes import is_random
from .reasons import may_record

STACKS = "stacks"
_MEETS_PACKED_ROWS = "meets packed rows"
# A layer's weights times the tokens, up to which an H100 is quicker than Python. Adapters add much Python, and no work.
MOST_WORK, MOST_ADAPTED_WORK = 2**37, 2**40
_HELD_GAIN = 4  # on those limits, once a recording exists
FINE_WORK = 2**35  # From here the device takes as long as the host, so riders cost time.
_COLLECTED = ("output_hidden_states", "output_attentions", "output_router_logits")


def recorder_for(
    base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, batch: Batch, reason: str | None,
    condition: "Condition | str | None",
) -> "Recorder | None":  # fmt: skip
    """It also tells the batch whether to be packed whatever that saves."""
    if not may_record(base, state, tokens):
        state.caches.pop(STACKS, None)
        if "graphs" in state.counters.awaited:
            state.counters.missed("graphs", "its device or stream replays no graph")
        return None
    facts = None if (reason := reason or call_reason(base, inputs, batch)) else facts_of(base, batch)
    found = reason or _variant(base, state, tokens, batch, condition)
    is_padded = not batch.real.all()
    if base.training and (found is Variant.NEW or is_padded):
        state.caches[_MEETS_PACKED_ROWS] = True
    if base.training and facts is not None and facts.is_random:
        # Dropout's masks follow the row's layout, which must not follow earlier calls: a resumed run has had none.
        work = _work(facts, batch)
        if work <= _HELD_GAIN * facts.most_work or state.options.graph_layers:
            batch.row_size = _row_size(int(batch.kept.sum()), _fineness(work))
        batch.packs_anyway = is_padded or batch.row_size is not None
    else:
        # Attention compiles for each layout, so training keeps to the packed one once it is bound to meet that.
        batch.packs_anyway = not isinstance(found, str) or (base.training and _MEETS_PACKED_ROWS in state.caches)
    if isinstance(found, str):
        (state.counters.skipped if found is Variant.NEW else state.counters.missed)("graphs", found)
        return None
    return Recorder(state, *found)


def _work(facts: "Facts", batch: Batch) -> int:
    return facts.weights * (int(batch.kept.sum()) - batch.repeats)


def _fineness(work: int) -> int:
    """How many sizes of row there are for each doubling."""
    return 16 if work > FINE_WORK else 4


def _row_size(tokens: int, fineness: int) -> int:
    return graphs.rounded(max(tokens + 1, 64), fineness)


def call_reason(base: Any, inputs: dict[str, Any], batch: Batch) -> str | None:
    fields = vars(base.config)
    if any(inputs.get(it) or fields.get(it) for it in _COLLECTED) or base.config.output_attentions:
        return "the call returns each layer's results"
    if batch.built_masks is not None or follows_last_position(base.config):
        return "its masks or its rotary frequencies are worked out on the host"
    if family_of(base).hybrid and makes_cache(base, inputs):
        return "the call returns recurrent states; use_cache=False would not"
    if _compat.saving_is_hooked() or torch.is_anomaly_enabled():
        return "a hook or anomaly detection must see what autograd saves"
    for name, it in inputs.items():
        if not isinstance(it, (Tensor, *CONSTANTS)) or (
            name != "inputs_embeds" and getattr(it, "requires_grad", False)
        ):
            return f"the call has {name}"
    return None


def _variant(
    base: Any, state: State, tokens: Tensor, batch: Batch, condition: "Condition | str | None"
) -> tuple[Variant, list[Any], int] | str:
    """The model's recordings, its trained parameters, and the fineness of its rows' sizes."""
    facts = facts_of(base, batch)
    work = _work(facts, batch)
    # Memory that is held for recordings serves larger batches too, since the ordinary path would need as much again.
    limit = facts.most_work * (1 if condition is None else _HELD_GAIN)
    if work > limit and not state.options.graph_layers:
        return "the device has enough work to hide the host's"
    if isinstance(variant := variant_for(state, condition or condition_of(base, tokens.device, facts)), str):
        return variant
    return variant, variant.facts["trained"], _fineness(work)


class Condition(NamedTuple):
    """A model as it is now, in all that its recordings depend on."""

    fingerprint: list[object]
    trains: bool
    trained: list[Any]  # the places of the parameters that get a gradient


def condition_of(base: Any, device: torch.device, facts: "Facts") -> Condition | str:
    if isinstance(current := fingerprint(base, device, facts.places), str):
        return current
    if any(kind == "_parameters" for kind, _ in facts.places.own):
        return "it has parameters outside its modules"
    held = facts.places.held if (trains := torch.is_grad_enabled()) else ()
    needs = [type(it := table.get(name)) is nn.Parameter and it.requires_grad for table, name in held]
    return Condition([current, trains, needs], trains, list(itertools.compress(held, needs)))


def condition_if_recorded(base: Any, state: State, device: torch.device, batch: Batch) -> Condition | str | None:
    """For before the call's read, while the device is still busy. None unless such calls have a recording."""
    variants = state.caches[STACKS].variants if STACKS in state.caches else ()
    is_held = any(it.lanes and it.facts["trains"] == torch.is_grad_enabled() for it in variants)
    return condition_of(base, device, facts_of(base, batch)) if is_held else None


def variant_for(state: State, condition: Condition | str) -> Variant | str:
    store = state.caches.get(STACKS) or state.caches.setdefault(STACKS, StackStore())
    if isinstance(condition, str):
        store.variants.clear()
        return condition
    variant = store.variant(condition.fingerprint)
    variant.facts.update(trains=condition.trains, trained=condition.trained)
    return variant.reason or variant


class Facts(NamedTuple):
    places: Any
    weights: int  # of a layer
    layers: int
    is_adapted: bool
    is_random: bool

    @property
    def most_work(self) -> int:
        return MOST_ADAPTED_WORK if self.is_adapted else MOST_WORK


def facts_of(base: Any, batch: Batch, with_embedding: bool = False) -> Facts:
    """They hold until the model is edited. Most families' tokens are looked up before the row is packed."""
    known: Any = batch.plans
    with_embedding = with_embedding or family_of(base).needs_ids
    key = STACKS, with_embedding and remembered(base, _new_token, _embedding)  # The plans outlast edits of that.
    if key not in known:
        outside = () if with_embedding else set(_embedding(base))
        weights = [it for part in base.modules() if not isinstance(part, nn.Embedding) for it in part.parameters(False)]
        count, trained = (sum(it.numel() for it in weights if it.requires_grad or is_any) for is_any in (True, False))
        layers = max(1, getattr(base.config, "num_hidden_layers", 1))
        is_adapted = 0 < trained < count / 10 or any(it and it.adapters for it in map(adapted, base.modules()))
        found = places_of(base, outside), count // layers, layers, is_adapted, is_random(base)
        known[key] = Facts(*found)
    return known[key]


def _embedding(base: Any) -> Iterator[nn.Module]:
    return base.get_input_embeddings().modules()


def _new_token(base: Any) -> object:
    return object()


class Recorder:
    """For one call."""

    def __init__(self, state: State, variant: Variant, places: list[Any], fineness: int) -> None:
        self._state, self._variant, self._places, self._fineness = state, variant, places, fineness

    def sizes(self, distinct: int, whole: int, sequences: int, exactly: int | None) -> Sizes:
        """Each rounded up so that it recurs. There is at least one rider, and sequences enough to keep theirs short."""
        self._count, repeats, sequences = distinct, whole - distinct, graphs.rounded(max(sequences, 16), 1) + 16
        if exactly is not None:
            return Sizes(exactly, exactly, sequences)
        tokens = _row_size(distinct, self._fineness)
        if self._fineness > 4 and all(it.tokens < tokens for it in self._variant.lanes):
            tokens = graphs.rounded(tokens * 21 // 20, self._fineness)  # A larger row drops a lane's recordings.
        whole = tokens * graphs.rounded(2 + -(-2 * repeats // tokens), 2) // 2
        return self._variant.sizes_for(Sizes(tokens, whole, sequences), repeats)

    def __call__(self, forward: Wrapper, base: Any, inputs: dict[str, Any], cache_name: str, cache: Any) -> Any:
        """As `forward(base, **inputs)`, whose mask is a `Batch` and whose cache is an `UnpackingCache` or None."""
        batch: Batch = inputs["attention_mask"]
        main = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
        tensors = {main: inputs[main]} | {name: it for name, it in inputs.items() if isinstance(it, Tensor)}
        constants = {name: it for name, it in inputs.items() if isinstance(it, CONSTANTS)}
        layout = {
            "cu_seqlens": batch.cu_seqlens,
            "key_mask": batch.key_mask,
            **(batch.sharing._asdict() if batch.sharing else {}),
        }
        layout = {name: it for name, it in layout.items() if it is not None}
        window = getattr(base.config, "sliding_window", None)
        is_random_here = facts_of(base, batch).is_random
        traits = batch.may_blind and batch.key_mask is not None, window if window and batch.longest <= window else 2**31
        facts, backend = self._variant.facts, requested_name()
        names, plans, redraws = (*tensors, *layout), batch.plans, is_random_here and is_checkpointed(base)
        own_inputs, has_cache = list(tensors), cache is not None

        def run(*given: Tensor) -> list[Tensor]:
            named, twin = dict(zip(names, given, strict=True)), Batch()
            twin.plans, twin.may_blind = plans, traits[0]
            twin.sharing = Sharing(named["sources"], named["firsts"]) if "sources" in named else None
            twin.laid_out(given[0], named.get("key_mask"), named["cu_seqlens"], traits[1])
            own: Any = {"attention_mask": twin, **({cache_name: CollectingCache()} if has_cache else {})}
            once = functools.partial(forward, base, **constants | {name: named[name] for name in own_inputs} | own)
            with use_backend(backend), contextlib.nullcontext() if is_random_here else _without_random_state(base):
                outputs = as_in_a_call(base, once)
            if set(outputs) - {"last_hidden_state", "pooler_output", cache_name}:
                raise ValueError("it returns more than its last hidden state")
            facts["outputs"] = type(outputs), "pooler_output" in outputs
            if has_cache:
                facts["layers"] = own[cache_name].indices
            return [outputs.last_hidden_state, *([own[cache_name].stacked()] if has_cache else [])]

        given = [*tensors.values(), *layout.values()]
        if any(it.device != given[0].device for it in given):
            self._state.counters.missed("graphs", "its inputs lie on several devices")
            return forward(base, **inputs)
        call = StackCall(run, given, self._places, redraws, self._count)
        kind: Hashable = names, tuple(constants.items()), traits, has_cache, given[0].requires_grad, given[0].dtype
        found = self._variant.replay(call, kind, self._state.counters.counts, is_random_here)
        if isinstance(found, str):
            self._state.counters.missed("graphs", found)
            return forward(base, **inputs)
        self._state.counters.took("graphs")
        if has_cache:
            cache.fill(found[1], facts["layers"])
        outputs, has_pooler = facts["outputs"]
        return outputs(last_hidden_state=found[0], **({"pooler_output": found[0]} if has_pooler else {}))


@contextlib.contextmanager
def _without_random_state(base: Any) -> Iterator[None]:
    """Checkpointing saves the generator's state, which older versions of torch refuse during a capture."""
    with contextlib.ExitStack() as undo:
        for module in base.modules() if is_checkpointed(base) else ():
            fields = vars(module)
            if (function := fields.get(_compat.CHECKPOINT)) is not None:
                undo.callback(fields.__setitem__, _compat.CHECKPOINT, function)
                fields[_compat.CHECKPOINT] = functools.partial(function, preserve_rng_state=False)
        yield
