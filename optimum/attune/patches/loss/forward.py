"""The causal language model's `forward`. Whatever the fused loss does not cover goes to the class's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.loss.loss_utils import ForCausalLMLoss

from ...ops._linear_cross_entropy import linear_cross_entropy
from ..binding import is_stock
from ..layers.known import homes, linear_is_stock
from .sharded_head import inside_hooks, is_sharded_linear

SETTING = "_attune_loss"  # the attribute that holds a model's Setting, while its loss is fused
FOREIGN_FORWARD = "its class's forward is not transformers' own"
_HEAD_ONLY = ("labels", "logits_to_keep", "return_dict")


class Setting(NamedTuple):
    parameters: tuple[str, ...]  # those of `forward` that can be given by position
    is_capped: bool  # whether the family applies `final_logit_softcapping`
    output: type
    backend: str | None


def family_of(model: nn.Module) -> Any:
    """The class whose `forward` the model has."""
    return next(kind for kind in type(model).__mro__ if "forward" in vars(kind))


def has_own_forward(family: Any) -> bool:
    *decorators, home = homes(family.forward)
    return home == family.__module__ and all(it.startswith("transformers.") for it in decorators)


def obstacle(model: Any) -> str | None:
    """What the fused loss would pass over. It is asked on every call, since adapters and hooks come and go."""
    head = model.lm_head
    is_sharded = type(head) is not nn.Linear and not torch.compiler.is_compiling() and is_sharded_linear(head)
    if type(head) is not nn.Linear and not is_sharded:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not a plain Linear"
    if head.bias is not None:
        return "its head has a bias"
    has_forward_hooks = (head._forward_pre_hooks or head._forward_hooks) and not is_sharded
    if has_forward_hooks or head._backward_pre_hooks or head._backward_hooks:
        return "its head has hooks"
    if hasattr(head, "_hf_hook") or not is_stock(head, "forward"):
        return "its head's forward is wrapped"
    if not linear_is_stock():
        return "torch's Linear is replaced or intercepted"
    if not torch.compiler.is_compiling() and not has_own_forward(family_of(model)):
        return FOREIGN_FORWARD
    if (
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    ):
        return "there are hooks on all modules"
    is_plain = is_sharded or type(head.weight) in (nn.Parameter, Tensor)
    if not is_plain or head.weight.shape != (head.out_features, head.in_features):
        return "its head's weight is sharded or quantised"
    if model.loss_function is not ForCausalLMLoss:
        return "it has a loss_function of its own"
    return None


def loss_forward(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In evaluation the logits are kept, since `Trainer` computes its metrics from them."""
    if model.training and (setting := getattr(model, SETTING, None)) is not None:
        given = {**dict(zip(setting.parameters, args, strict=False)), **kwargs}
        is_well_formed = len(given) == len(args) + len(kwargs)
        if is_well_formed and _only_needs_loss(model, given) and obstacle(model) is None:
            return _fused(model, setting, given)
    return forward(model, *args, **kwargs)


def _fused(model: Any, setting: Setting, given: dict[str, Any]) -> Any:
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
            softcap=model.config.final_logit_softcapping if setting.is_capped else None,
            divisor=divisor.to(hidden.device) if isinstance(divisor, Tensor) else divisor,
            backend=setting.backend,
        )

    loss = loss_of(hidden) if type(head) is nn.Linear else inside_hooks(head, hidden, loss_of)
    return setting.output(loss=loss, **{name: value for name, value in outputs.items() if name != "last_hidden_state"})


def _only_needs_loss(model: Any, given: dict[str, Any]) -> bool:
    """A tuple has no place for absent logits, and `logits_to_keep` asks for some."""
    keep, as_dict = given.get("logits_to_keep", 0), given.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return given.get("labels") is not None and as_dict and isinstance(keep, int) and keep == 0
