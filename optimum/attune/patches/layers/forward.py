"""The `forward` of a recognised layer or part. Under torch.compile the stock code runs, for the compiler to fuse."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ... import _compat
from ..._pickles import stored_as
from ...backends.registry import requested_name
from ...ops._checks import is_transformed
from ...ops._fusing import fusing_backend
from ...runtime.mask import Mask
from ..attention.recompute import request_for, weights_are_collected
from ..snapshot import remembered
from ..state import STATE, Wrapper
from .attention import AttentionPlan, plan_attention
from .layer import LayerPlan, plan_layer
from .mlp import activation_of, plan_mlp
from .norm import plan_norm
from .parts import Fusing, may_replace


def plan_of(module: nn.Module) -> Any:
    """How a module can be computed with fused operations; None if it cannot."""
    if any(_compat.global_hooks()) or not may_replace(module):
        return None
    return plan_norm(module) or plan_mlp(module) or plan_attention(module) or plan_layer(module)


@stored_as("fused")
def fused_forward(forward: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 else None if args else kwargs.get("hidden_states")
    if is_compiling() or not isinstance(x, Tensor) or x.is_nested or is_transformed() or _compat.get_tracing_state():
        return forward(module, *args, **kwargs)
    state, mask = vars(module)[STATE], kwargs.get("attention_mask")
    # A checkpointed layer must save the same tensors when it runs again, after a `use_backend` block has closed.
    request = request_for(module, mask) if module.training or torch.is_grad_enabled() else None
    name = state.options.backend or (requested_name() if request is None else request.backend)
    fusing = None if fusing_backend("rms_norm", name, x, x) is None else Fusing(name)
    if not fusing and not kwargs:
        return forward(module, *args)  # A norm or an MLP has nothing to gain.

    plans = mask.plans if type(mask) is Mask else None
    if plans is None or (plan := plans.get(module)) is None:
        plan = remembered(module, plan_of)
        if plans is not None:
            plans[module] = plan
    others = {name: it for name, it in kwargs.items() if name != "hidden_states"} if not args else kwargs
    takes_keywords = type(plan) in (LayerPlan, AttentionPlan)
    if plan is None or not (plan.takes(x, others) if takes_keywords else not others):
        state.counters.missed(
            "layers", f"{type(module).__name__} was changed after patching, or is called in another way"
        )
        return forward(module, *args, **kwargs)
    if fusing:
        state.counters.took("layers")
    else:
        state.counters.missed("layers", f"no backend has fused operations for {x.dtype} on {x.device.type}")
    if type(plan) is not LayerPlan:
        return plan.run(module, x, fusing, **others)

    wants_weights = weights_are_collected() if request is None else request.weights
    checkpoints = module.training and getattr(module, "gradient_checkpointing", False) and torch.is_grad_enabled()
    if not checkpoints or not _compat.checkpoints_in_forward(type(module)):
        return plan.run(module, x, fusing, wants_weights, **others)
    # A recomputation would write into a cache a second time.
    others |= {name: None for name in ("cache", "past_key_values") if name in others}
    return getattr(module, _compat.CHECKPOINT)(functools.partial(_run, plan, module, fusing, wants_weights, others), x)


def _run(plan: LayerPlan, layer: Any, fusing: Fusing | None, wants_weights: bool, kwargs: Any, x: Tensor) -> Tensor:
    return plan.run(layer, x, fusing, wants_weights, **kwargs)


@stored_as("gelu")
def gelu_forward(forward: Wrapper, activation: nn.Module, /, input: Tensor) -> Tensor:
    """GPT-2 spells GELU's tanh form out in eight operations, and torch has it as one."""
    if not is_compiling() and not remembered(activation, _is_gelu):
        return forward(activation, input)
    return nn.functional.gelu(input, approximate="tanh")


def _is_gelu(activation: nn.Module) -> bool:
    return may_replace(activation) and activation_of(activation) == "gelu_tanh"
