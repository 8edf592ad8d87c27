"""Decides which causal language models are understood, and wraps their `forward`."""

import inspect
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

from ...backends.registry import all_backends
from ..binding import assign
from ..report import Entry
from ..wrapping import can_wrap, unwrap, wrap
from .forward import FOREIGN_FORWARD, SETTING, Setting, family_of, has_own_forward, loss_forward, obstacle

_NAME = "loss"
_GPT2 = "GPT2LMHeadModel"
_CAPPED = ("Gemma2ForCausalLM", "Gemma3ForCausalLM")
_FAMILIES = (
    *(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Phi3")),
    *_CAPPED,
    _GPT2,
)


def switch_loss(root: nn.Module, wanted: bool | None, backend: str | None, rollback: ExitStack) -> list[Entry]:
    """`wanted=None` keeps each model's earlier choice, and so does `backend=None`."""
    entries = []
    for path, model in root.named_modules():
        is_on = vars(model).get(SETTING) is not None
        if wanted is False and is_on:
            assign(model, SETTING, None, rollback)  # The wrapper stays, and hands every call on.
        elif (wanted or is_on) and isinstance(model, GenerationMixin):
            reason = _objection(model)
            if reason is None:
                detail = _switch(model, backend, rollback)
                reason = obstacle(model)
            entries.append(Entry(_NAME, path, reason is None, f"{type(model).__name__}: {reason or detail}"))
    if wanted and not entries:
        return [Entry(_NAME, "", False, f"{type(root).__name__}: holds no causal language model")]
    return entries


def restore_loss(root: nn.Module) -> None:
    for model in root.modules():
        if SETTING in vars(model):
            del vars(model)[SETTING]
            unwrap(model, loss_forward)


def _switch(model: Any, backend: str | None, rollback: ExitStack) -> str:
    if backend is None:
        backend = getattr(vars(model).get(SETTING), "backend", None)
    elif not hasattr(all_backends()[backend], "linear_cross_entropy"):
        backend = None  # It was named for the operations that it has.
    family = family_of(model)
    parameters = inspect.signature(family.forward).parameters.values()
    positional = tuple(it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD)[1:]
    output = CausalLMOutputWithCrossAttentions if family.__name__ == _GPT2 else CausalLMOutputWithPast
    if SETTING not in vars(model):
        wrap(model, loss_forward, rollback)
    assign(model, SETTING, Setting(positional, family.__name__ in _CAPPED, output, backend), rollback)
    runs_on = "the fastest backend for each call" if backend is None else f"backend {backend!r}"
    return f"in training, returns the loss without logits; runs on {runs_on}"


def _objection(model: Any) -> str | None:
    if SETTING in vars(model):
        return None
    family = family_of(model)
    if family.__name__ not in _FAMILIES or not family.__module__.startswith("transformers.models."):
        return "its forward is not known to end in a linear head and a plain cross-entropy"
    if not has_own_forward(family):
        return FOREIGN_FORWARD
    return None if can_wrap(model) else "its forward is already replaced"
