"""A language model's `forward` in training. Its own code runs, around logits that are never computed."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._pickles import stored_as
from ...backends import devices
from ...backends.registry import all_backends
from ...ops._checks import autocast_is_on
from ...ops._linear_cross_entropy import linear_cross_entropy
from ...runtime.batch import can_read
from ..calls import by_name
from ..layers.projection import terms_of
from ..state import STATE, Wrapper
from .logits import Logits, Loss
from .reasons import HEAD, call_reason, reason_now
from .sharded_head import inside_hooks, is_sharded_linear

_HEAD_IS_RUNNING = "loss"
LOSS_ONLY = "loss only"  # in a model's caches, while its caller is known to want no logits


def loss_backend(name: str | None) -> str | None:
    """A backend may have been named for the operations that it has."""
    return name if name is not None and _has_loss(name) else None


@torch.compiler.assume_constant_result
def _has_loss(name: str) -> bool:
    return hasattr(all_backends()[name], "linear_cross_entropy")


@stored_as("loss")
def loss_forward(forward: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In evaluation the logits are usually kept, since `Trainer` computes its metrics from them."""
    is_wanted = model.training or LOSS_ONLY in getattr(model, STATE).caches
    if not is_wanted or (given := by_name(model, args, kwargs)) is None:
        return forward(model, *args, **kwargs)
    state, is_counted = getattr(model, STATE), not torch.compiler.is_compiling()
    if is_counted and (base_state := vars(model.base_model).get(STATE)) is not None:
        base_state.caches[_HEAD_IS_RUNNING] = True
    if reason := call_reason(model, given) or reason_now(model):
        outputs = forward(model, *args, **kwargs)
    else:
        outputs, reason = _without_logits(forward, model, args, kwargs, _labels_ahead(given))
    if is_counted and reason is None:
        state.counters.took("loss")
    elif is_counted and torch.is_grad_enabled():
        state.counters.missed("loss", reason)
    return outputs


@stored_as("loss bypass")
def note_bypass(base: Any) -> None:
    """Some trainers call the base model themselves, and never the head."""
    if not torch.compiler.is_compiling():
        state = vars(base)[STATE]
        if not state.caches.pop(_HEAD_IS_RUNNING, False) and base.training and torch.is_grad_enabled():
            state.counters.missed("loss", "the caller runs the base model and computes a loss itself")


class _DeferredHead(nn.Module):
    """Takes the head's place for one call of the model."""

    def __init__(self, head: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.head, self.loss = head, loss
        self.uses: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        head = self._modules["head"]
        return head if name == "head" else getattr(head, name)

    def forward(self, hidden: Tensor) -> Logits:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if autocast_is_on(device) else hidden.dtype
        return Logits(self.head, hidden, dtype, self.loss, self.uses)


def _labels_ahead(given: dict[str, Any]) -> Any:
    """They travel to the host before the layers' work is queued, so that the loss need not wait for that."""
    labels: Any = given.get("labels") if given.get("shift_labels") is None else given["shift_labels"]
    is_worth = isinstance(labels, Tensor) and not devices.reads_are_free(labels) and can_read(labels)
    return devices.read_later(labels) if is_worth else None


def _most_scored(labels: Any, ignore_index: int, vocabulary: int) -> int | None:
    values = labels()
    scored = values[values != ignore_index]
    return len(scored) if ((scored >= 0) & (scored < vocabulary)).all() else None


def _without_logits(forward: Wrapper, model: Any, args: Any, kwargs: Any, labels: Any) -> tuple[Any, str | None]:
    """The outputs, and why they have logits after all."""
    state = getattr(model, STATE)
    path, _, name = state.settings[HEAD].rpartition(".")
    children = model.get_submodule(path)._modules
    head = children[name]
    deferred = children[name] = _DeferredHead(
        head, functools.partial(_loss, loss_backend(state.options.backend), labels)
    )
    try:
        outputs = forward(model, *args, **kwargs)
    finally:
        children[name] = head
    if deferred.uses == {"cross_entropy"}:
        return type(outputs)(**{name: it for name, it in outputs.items() if type(it) is not Logits}), None
    values = {name: it.values() if type(it) is Logits else it for name, it in outputs.items()}
    return type(outputs)(**values), "its forward does more with the logits than to scale, cap and score them"


def _loss(
    backend: str | None, labels: Any, logits: Logits, targets: Tensor, ignore_index: int, divisor: float | None
) -> Tensor:
    head, factor = logits.head, logits.factor()

    def loss_of(hidden: Tensor) -> Tensor:
        terms, biases = terms_of(head, hidden)
        if logits.columns != head.out_features:
            terms, biases = [(x, it[: logits.columns]) for x, it in terms], [it[: logits.columns] for it in biases]
        if factor != 1.0:
            terms, biases = [(x * factor, weight) for x, weight in terms], [it * factor for it in biases]
        biases += [] if logits.bias is None else [logits.bias * (logits.cap or 1.0)]
        return linear_cross_entropy(
            *terms[0],
            targets,
            bias=sum(biases[1:], biases[0]) if biases else None,
            low_rank=terms[1:],
            ignore_index=ignore_index,
            softcap=logits.cap,
            divisor=divisor,
            most_scored=labels and functools.partial(_most_scored, labels, ignore_index, logits.columns),
            backend=backend,
        )

    return inside_hooks(head, logits.hidden, loss_of) if is_sharded_linear(head) else loss_of(logits.hidden)
