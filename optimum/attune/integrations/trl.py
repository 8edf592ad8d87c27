"""TRL's trainers give a language model a `forward` that calls its base model and scores the labels by itself."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import _compat
from ..backends import devices
from ..families.heads import HeadCall, Reads
from ..ops._token_log_probs import TokenScores, token_log_probs
from ..patches.foreign import calls_are_intercepted, has_hooks, home
from ..patches.layers.projection import is_plain_linear
from ..patches.loss.forward import loss_backend
from ..patches.padding.head import takes_batch
from ..patches.patcher import Patcher
from ..patches.state import state_of
from ..patches.static.graph_ends import between_graphs
from ..runtime.batch import KEYWORD, Batch, can_read, on_device

UNDERSTOOD = ((1, 20), (1, 21))  # the releases whose `forward` this file has been held against
_FILE = "trl.trainer.utils"
_SETTINGS = {"temperature", "cast_lm_head_to_fp32", "outputs", "logit_scale", "final_logit_softcapping", "text_config"}
_CUT = "vocab_size"  # From 1.21: how many of the head's rows are scored, if not all.
_FOR_THE_HEAD = ("fused_lm_head", "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")
# The hidden states and targets to score, what gives a result the labels' shape, and how many tokens have a label.
_Selection = tuple[Tensor, Tensor, Callable[[Tensor], Tensor], Tensor | int]


def version_reason() -> str | None:
    version = sys.modules["trl"].__version__
    if Version(version).release[:2] in UNDERSTOOD:
        return None
    return f"TRL {version} is not understood, so it scores tokens itself, and padding is skipped on evidence"


def score_for_trl(patcher: Patcher) -> None:
    for model in patcher.each(PreTrainedModel) if _FILE in sys.modules else ():
        held: Any = vars(model).get("forward")
        found = getattr(vars(model).get(_compat.FORWARD_BEFORE_AUTOCAST, held), "__func__", None)
        ours = next((it for it in (getattr(held, "__func__", None), found) if type(it) is _Scoring), None)
        if ours is None and (found is None or home(found) != _FILE or type(held) is not MethodType):
            continue
        settings = ours.settings if ours else dict(inspect.getclosurevars(found).nonlocals)  # type: ignore[arg-type]
        reason = version_reason() or (None if settings.keys() >= _SETTINGS else "TRL's forward is not understood")
        if reason is None:
            patcher.state(model)
            if ours is None:
                vars(model)["forward"] = MethodType(
                    _Scoring(held.__func__, settings, held.__func__ is not found), model
                )
            reason = "fuse_loss is off" if patcher.options(model).fuse_loss is False else _head_reason(model, settings)
        patcher.report("loss", model, not reason, reason or "scores the labelled tokens for TRL, without logits")


def release(model: nn.Module) -> None:
    """Where other code has wrapped ours since, that stays, and does nothing on a model that is not patched."""
    for slot in ("forward", _compat.FORWARD_BEFORE_AUTOCAST):
        if type(ours := getattr(vars(model).get(slot), "__func__", None)) is _Scoring:
            vars(model)[slot] = MethodType(ours.__wrapped__, model)


class _Scoring:
    """Around TRL's function. It tells the base model which positions are scored, and scores them if it can."""

    def __init__(self, function: Any, settings: dict[str, Any], needs_autocast: bool) -> None:
        self.__wrapped__, self.__name__ = function, "forward"
        self.settings: dict[str, Any] = {name: settings.get(name) for name in (*_SETTINGS, _CUT)}
        self.needs_autocast = needs_autocast  # accelerate's wrapper lies inside this one.

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = state_of(model)
        if state is None or not kwargs.get("fused_lm_head") or torch.compiler.is_compiling():
            return self.__wrapped__(model, *args, **kwargs)
        batch = Batch(HeadCall(Reads.NEXT_TOKENS, dict(kwargs), None, None))
        if takes_batch(model.base_model):
            kwargs[KEYWORD] = batch
        reason = "fuse_loss is off" if state.options.fuse_loss is False else None
        if reason := reason or _head_reason(model, self.settings) or _call_reason(kwargs, self.settings):
            state.counters.skipped("loss", reason)
            return self.__wrapped__(model, *args, **kwargs)
        state.counters.took("loss")
        with _autocast() if self.needs_autocast else contextlib.nullcontext():
            inputs = {name: it for name, it in kwargs.items() if name not in _FOR_THE_HEAD}
            hidden = model.base_model(*args, **inputs | {"use_cache": False}).last_hidden_state
            return self._scored(model, hidden, kwargs, batch, loss_backend(state.options.backend))

    def _scored(self, model: Any, hidden: Tensor, given: dict[str, Any], batch: Batch, backend: str | None) -> Any:
        settings, head, shifts = self.settings, model.get_output_embeddings(), int(given.get("shift_labels") is None)
        labels = given["labels" if shifts else "shift_labels"].to(hidden.device)[:, shifts:]
        rows, targets, spread, scored = (_labelled if can_read(labels) else _every)(hidden, labels, batch)
        scores = token_log_probs(
            rows, head.weight, targets, head.bias,
            scale=settings["logit_scale"], softcap=settings["final_logit_softcapping"],
            temperature=settings["temperature"], backend=backend,
        )  # fmt: skip
        fields = {name: spread(getattr(scores, name)) for name in {"log_probs", *settings["outputs"]}}
        count = given.get("num_items_in_batch")
        loss = -fields["log_probs"].sum() / (scored if count is None else count)
        return sys.modules[_FILE].FusedCausalLMOutput(loss=loss, label_mask=labels != -100, **fields)


def _labelled(hidden: Tensor, labels: Tensor, batch: Batch) -> _Selection:
    shifts = hidden.shape[1] - labels.shape[1]
    known = labels.numpy(force=True) if batch.selected is None else batch.selected[:, shifts:]
    places = np.flatnonzero(known != -100)
    # Lengths recur if the last token is scored a few times more.
    repeated = np.pad(
        places,
        (0, devices.round_length(len(places), hidden.device, 8) - len(places)),
        "edge" if len(places) else "constant",
    )
    index, rows = on_device(np.stack([repeated, repeated + shifts * (repeated // labels.shape[1])]), hidden.device)

    def spread(x: Tensor) -> Tensor:
        return x.new_zeros(labels.numel()).index_copy(0, index[: len(places)], x[: len(places)]).view(labels.shape)

    return hidden.flatten(0, 1).index_select(0, rows), labels.flatten()[index], spread, max(1, len(places))


def _every(hidden: Tensor, labels: Tensor, batch: Batch) -> _Selection:
    """Where the labels must not be read, all positions are scored, in a length that recurs."""
    room, is_labelled = devices.training_length(hidden.shape[1], hidden.device), labels != -100
    rows = nn.functional.pad(hidden, (0, 0, 0, room - hidden.shape[1])).flatten(0, 1)
    targets = nn.functional.pad(labels.where(is_labelled, 0), (0, room - labels.shape[1])).flatten()
    rows = between_graphs(rows)

    def spread(x: Tensor) -> Tensor:
        return between_graphs(x).view(-1, room)[:, : labels.shape[1]].masked_fill(~is_labelled, 0)

    return rows, targets, spread, is_labelled.sum().clamp(min=1)


def _autocast() -> Any:
    from accelerate.utils import get_mixed_precision_context_manager

    return get_mixed_precision_context_manager(native_amp=True)


def _head_reason(model: Any, settings: dict[str, Any]) -> str | None:
    head = model.get_output_embeddings()
    is_plain = is_plain_linear(head) and not has_hooks(head) and devices.is_plain(head.weight)
    if not is_plain or head.weight.shape != (head.out_features, head.in_features):
        return "TRL scores the tokens itself for a head that is sharded, adapted or hooked"
    has_others = not set(settings["outputs"]) <= set(TokenScores._fields)
    if has_others or settings["cast_lm_head_to_fp32"] or settings.get(_CUT):
        return "TRL scores the tokens itself with these settings"
    return None


def _call_reason(given: dict[str, Any], settings: dict[str, Any]) -> str | None:
    labels = given.get("labels") if given.get("shift_labels") is None else given["shift_labels"]
    routes = given.get("output_router_logits", getattr(settings["text_config"], "output_router_logits", False))
    if routes or given.get("support_ids") is not None or given.get("score_ids") is not None:
        return "TRL scores the tokens itself beside a router's loss or a truncated support"
    is_usable = (
        isinstance(labels, Tensor)
        and labels.ndim == 2
        and (can_read(labels) or devices.compiles_each_shape(labels.device))
    )
    return None if is_usable and not calls_are_intercepted() else "the labels cannot be read on the host"
