"""Why a model, or one call of it, computes its logits."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.loss import loss_utils

from ... import _compat
from ...backends import devices
from ...families import family_of
from ..calls import parameters_of
from ..foreign import PASSIVE, SHARDING, calls_are_intercepted, has_hooks, is_stock_class, is_stock_file
from ..layers.projection import adapted, is_plain_linear
from ..padding.head import LOSS_FILES, has_stock_loss
from ..snapshot import remembered
from ..state import STATE
from .sharded_head import is_sharded_linear

HEAD = "loss"  # the setting that holds the output projection's path


def head_path(model: Any) -> str | None:
    """That of a language model's output projection."""
    scores = "labels" in parameters_of(model) or isinstance(model, GenerationMixin)
    head = model.get_output_embeddings() if scores else None
    return next((path for path, it in model.named_modules() if it is head), None)


def class_reason(model: Any) -> str | None:
    if not is_stock_class(type(model)):
        return "its class's forward is not transformers' own"
    return "its forward does not end in a plain cross-entropy" if family_of(model).own_loss else None


def head_reason(model: Any) -> str | None:
    """What the fused loss would pass over."""
    *around, head = _way_to_head(model)
    if any(has_hooks(it, PASSIVE) or not is_stock_class(type(it)) for it in around):
        return "a module around its head has hooks, or is not transformers' own"
    is_sharded = is_sharded_linear(head)
    if has_hooks(head, SHARDING if is_sharded else ()):
        return "its head has hooks, or its forward is wrapped"
    linear = _linear_in(head)
    if type(linear) is not nn.Linear and not is_sharded:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a Linear with or without plain LoRA"
    if not is_sharded and not is_plain_linear(linear):
        return "torch's Linear is replaced"
    return _weight_reason(linear) if has_stock_loss(model) else "it has a loss_function of its own"


def _linear_in(head: nn.Module) -> Any:
    return head if (found := adapted(head)) is None else found.base


def _way_to_head(model: Any) -> list[Any]:
    modules = [model]
    for name in getattr(model, STATE).settings[HEAD].split("."):
        modules.append(getattr(modules[-1], name))
    return modules[1:]


def _weight_reason(head: Any) -> str | None:
    is_plain = type(head) is not nn.Linear or devices.is_plain(head.weight)
    is_whole = is_plain and head.weight.shape == (head.out_features, head.in_features)
    return None if is_whole else "its head's weight is sharded or quantised"


def _examine(model: Any) -> str | None:
    return class_reason(model) or head_reason(model)


def _parts(model: Any) -> list[nn.Module]:
    *around, head = _way_to_head(model)
    return [*around, *head.modules()]


@torch.compiler.assume_constant_result
def _are_stock_classes(kind: type) -> bool:
    is_stock = is_stock_class(kind) and is_stock_class(nn.Linear) and is_stock_file(vars(loss_utils))
    return is_stock and not family_of(kind).own_loss


def reason_now(model: Any) -> str | None:
    head = _way_to_head(model)[-1]
    if torch.compiler.is_compiling():
        is_bare = type(head) is nn.Linear and not any(getattr(head, hooks) for hooks in _compat.HOOKS)
        is_stock = is_bare and not hasattr(head, "_hf_hook") and not hasattr(model, _compat.OWN_LOSS)
        return _weight_reason(head) if is_stock and _are_stock_classes(type(model)) else "its head is not stock"
    reason = remembered(model, _examine, _parts, LOSS_FILES) or _weight_reason(_linear_in(head))
    return reason or ("torch's functions are intercepted" if calls_are_intercepted() else None)


def call_reason(model: Any, given: dict[str, Any]) -> str | None:
    """A tuple has no place for absent logits, and `logits_to_keep` asks for some."""
    if given.get("labels") is None:
        return "the call has no labels"
    keep, as_dict = given.get("logits_to_keep", 0), given.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return None if as_dict and isinstance(keep, int) and keep == 0 else "the call asks for logits"
