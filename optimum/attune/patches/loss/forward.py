"""The causal language model's `forward`. Whatever the fused loss does not cover goes to the class's own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

from ... import _compat
from ..._pickles import stored_as
from ...backends.registry import all_backends
from ...families.heads import Reads, reads_of
from ...ops._linear_cross_entropy import linear_cross_entropy
from ..calls import by_name
from ..foreign import SHARDING, calls_are_intercepted, has_hooks, is_stock_class, is_stock_file
from ..layers.projection import is_plain_linear
from ..padding.head import LOSS_FILES, has_stock_loss, outside_base
from ..snapshot import remembered
from ..state import STATE, Wrapper
from .sharded_head import inside_hooks, is_sharded_linear

_HEAD_ONLY = ("labels", "logits_to_keep", "return_dict")
_HEAD_IS_RUNNING = "loss"


def class_reason(model: Any) -> str | None:
    if not is_stock_class(type(model)):
        return "its class's forward is not transformers' own"
    if reads_of(model) is not Reads.NEXT_TOKENS:
        return "its forward is not known to end in a linear head and a plain cross-entropy"
    return None


def head_reason(model: Any) -> str | None:
    """What the fused loss would pass over."""
    head = model.lm_head
    is_sharded = is_sharded_linear(head)
    if type(head) is not nn.Linear and not is_sharded:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if head.bias is not None:
        return "its head has a bias"
    if has_hooks(head, SHARDING if is_sharded else ()):
        return "its head has hooks, or its forward is wrapped"
    if not is_sharded and not is_plain_linear(head):
        return "torch's Linear is replaced"
    if not has_stock_loss(model):
        return "it has a loss_function of its own"
    return _weight_reason(head)


def _weight_reason(head: Any) -> str | None:
    is_plain = type(head) is not nn.Linear or type(head.weight) in (nn.Parameter, Tensor)
    if is_plain and head.bias is None and head.weight.shape == (head.out_features, head.in_features):
        return None
    return "its head's weight is sharded or quantised" if head.bias is None else "its head has a bias"


def _examine(model: Any) -> str | None:
    return class_reason(model) or head_reason(model)


@torch.compiler.assume_constant_result
def _are_stock_classes(kind: type) -> bool:
    return is_stock_class(kind) and is_stock_class(nn.Linear) and is_stock_file(vars(loss_utils))


def loss_backend(name: str | None) -> str | None:
    """A backend may have been named for the operations that it has."""
    return name if name is not None and _has_loss(name) else None


@torch.compiler.assume_constant_result
def _has_loss(name: str) -> bool:
    return hasattr(all_backends()[name], "linear_cross_entropy")


def _reason_now(model: Any) -> str | None:
    if torch.compiler.is_compiling():
        head = model.lm_head
        is_bare = type(head) is nn.Linear and not any(getattr(head, hooks) for hooks in _compat.HOOKS)
        is_stock = is_bare and not hasattr(head, "_hf_hook") and model.loss_function is loss_utils.ForCausalLMLoss
        return _weight_reason(head) if is_stock and _are_stock_classes(type(model)) else "its head is not stock"
    reason = remembered(model, _examine, outside_base, LOSS_FILES) or _weight_reason(model.lm_head)
    return reason or ("torch's functions are intercepted" if calls_are_intercepted() else None)


@stored_as("loss")
def loss_forward(forward: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In evaluation the logits are kept, since `Trainer` computes its metrics from them."""
    if not model.training or (given := by_name(model, args, kwargs)) is None:
        return forward(model, *args, **kwargs)
    state = getattr(model, STATE)
    reason = _call_reason(model, given) or _reason_now(model)
    if not torch.compiler.is_compiling():
        if reason is None:
            state.counters.took("loss")
        elif torch.is_grad_enabled():
            state.counters.missed("loss", reason)
        if (base_state := vars(model.base_model).get(STATE)) is not None:
            base_state.caches[_HEAD_IS_RUNNING] = True
    return forward(model, *args, **kwargs) if reason else _fused(model, given, loss_backend(state.options.backend))


@stored_as("loss bypass")
def note_bypass(base: Any) -> None:
    """Some trainers call the base model themselves, and never the head."""
    if not torch.compiler.is_compiling():
        state = vars(base)[STATE]
        if not state.caches.pop(_HEAD_IS_RUNNING, False) and base.training and torch.is_grad_enabled():
            state.counters.missed("loss", "the caller runs the base model and computes a loss itself")


def _fused(model: Any, given: dict[str, Any], backend: str | None) -> Any:
    outputs = model.base_model(**{name: value for name, value in given.items() if name not in _HEAD_ONLY})
    hidden = outputs.last_hidden_state
    ignore_index, targets = given.get("ignore_index", -100), given.get("shift_labels")
    if targets is None:
        targets = nn.functional.pad(given["labels"], (0, 1), value=ignore_index)[..., 1:]
    divisor = given.get("num_items_in_batch")
    head = model.lm_head

    def loss_of(hidden: Tensor) -> Tensor:
        return linear_cross_entropy(
            hidden.flatten(0, -2),
            head.weight,
            targets.flatten().to(hidden.device),
            ignore_index=ignore_index,
            softcap=model.config.final_logit_softcapping if _caps_logits(type(model)) else None,
            divisor=divisor.to(hidden.device) if isinstance(divisor, Tensor) else divisor,
            backend=backend,
        )

    loss = loss_of(hidden) if type(head) is nn.Linear else inside_hooks(head, hidden, loss_of)
    output = CausalLMOutputWithCrossAttentions if hasattr(outputs, "cross_attentions") else CausalLMOutputWithPast
    return output(loss=loss, **{name: value for name, value in outputs.items() if name != "last_hidden_state"})


@torch.compiler.assume_constant_result
def _caps_logits(kind: type) -> bool:
    return "Gemma" in kind.__name__


def _call_reason(model: Any, given: dict[str, Any]) -> str | None:
    """A tuple has no place for absent logits, and `logits_to_keep` asks for some."""
    if given.get("labels") is None:
        return "the call has no labels"
    keep, as_dict = given.get("logits_to_keep", 0), given.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return None if as_dict and isinstance(keep, int) and keep == 0 else "the call asks for logits"
