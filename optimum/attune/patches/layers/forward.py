"""The `forward` of a recognised layer or part. Under torch.compile the stock code runs, for the compiler to fuse."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.modeling_layers import GradientCheckpointingLayer

from ... import _compat
from ..._pickles import stored_as
from ...backends.registry import requested_name
from ...ops._checks import is_transformed
from ...ops._fusing import fusing_backend
from ...runtime.mask import Mask
from ..attention.recompute import request_for, weights_are_collected
from ..snapshot import remembered
from ..state import STATE, Wrapper
from .activation import activation_of
from .attention import CACHE_NAMES
from .checkpoints import checkpointed_layers, is_default, runs_only, trying_first
from .lowering import lower
from .norm import NormPlan, plan_norm
from .parts import Fusing, may_replace
from .program import Program


def plan_of(module: nn.Module) -> NormPlan | dict[Any, Program | None] | None:
    """A norm's plan, or room for a program for each kind of call. None if the module's own code must run."""
    if any(_compat.global_hooks()) or not may_replace(module):
        return None
    return {} if module._modules else plan_norm(module)


@stored_as("fused")
def fused_forward(forward: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (found := _planned(module, args, kwargs)) is None:
        return forward(module, *args, **kwargs)
    (x, plan, fusing, checkpoints), counters = found, vars(module)[STATE].counters
    if not fusing:
        counters.missed("layers", f"no backend has fused operations for {x.dtype} on {x.device.type}")
    elif plan is None:
        counters.missed("layers", f"{type(module).__name__} was changed after patching, or is called in another way")
    else:
        counters.took("layers")
    if plan is None:
        return forward(module, *args, **kwargs)
    if type(plan) is NormPlan:
        return plan.run(module, fusing, x)
    if not checkpoints or not _compat.checkpoints_in_forward(type(module)):
        return plan.run(module, fusing, (*args, *kwargs.values()))
    checkpoint, others = getattr(module, _compat.CHECKPOINT), _without_cache(kwargs)
    if args and is_default(checkpoint) and (out := plan.run_recomputed(module, fusing, (*args, *others))) is not None:
        return out
    return checkpoint(functools.partial(_run, plan, module, fusing, others), *args)


def _planned(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Any, Fusing | None, bool] | None:
    """The call's input, its plan, and whether it is checkpointed. None if it is no case for fusing."""
    x = args[0] if args else kwargs.get("hidden_states")
    if is_compiling() or not isinstance(x, Tensor) or x.is_nested or is_transformed() or _compat.get_tracing_state():
        return None
    state, mask = vars(module)[STATE], kwargs.get("attention_mask")
    if len(args) > 1 and mask is None:
        mask = next((it for it in args if type(it) is Mask), None)
    # A checkpointed layer must save the same tensors when it runs again, after a `use_backend` block has closed.
    request = request_for(module, mask) if module.training or torch.is_grad_enabled() else None
    name = state.options.backend or (requested_name() if request is None else request.backend)
    chains = request is not None and not request.is_watched and torch.is_grad_enabled()
    is_token = type(mask) is Mask and mask.ring is not None and not _compat.len_torch_dispatch_stack()
    fusing = None if fusing_backend("rms_norm", name, x, x) is None else Fusing(name, chains, is_token)
    if not fusing and not kwargs:
        return None  # A norm or an MLP has nothing to gain.

    plan: Any
    plans = mask.plans if type(mask) is Mask else None
    if plans is None or (plan := plans.get(module)) is None:
        plan = remembered(module, plan_of)
        if plans is not None:
            plans[module] = plan
    arguments = (*args, *kwargs.values())
    checkpoints = module.training and getattr(module, "gradient_checkpointing", False) and torch.is_grad_enabled()
    if type(plan) is dict:
        spied = weights_are_collected() if request is None else request.weights
        call = tuple([_kind(it, x) if type(it) is tuple else type(it) for it in arguments]), tuple(kwargs)
        if (key := (*call, fusing is not None, spied, is_token, checkpoints, x.ndim)) not in plan:
            plan[key] = lower(module, *key[:6]) if x.ndim == 3 or len(arguments) == 1 else None
        plan = plan[key]
    elif len(arguments) != 1:
        plan = None
    return x, plan, fusing, checkpoints


def _without_cache(kwargs: dict[str, Any]) -> list[Any]:
    """Their values. A recomputation would write into a cache a second time."""
    return [None if name in CACHE_NAMES else it for name, it in kwargs.items()]


def _recomputed(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The layer's result, if a call of it would run nothing but a program that can be its own checkpoint."""
    if not args or not runs_only(fused_forward, layer) or (found := _planned(layer, args, kwargs)) is None:
        return None
    _, plan, fusing, checkpoints = found
    if not checkpoints or type(plan) is not Program:
        return None
    if (out := plan.run_recomputed(layer, fusing, (*args, *_without_cache(kwargs)))) is not None:
        vars(layer)[STATE].counters.took("layers")
    return out


def fused_first(forward: Wrapper, base: Any) -> Wrapper:
    """For a base model's `forward`, so that its layers' programs may take the place of their checkpoints."""
    if is_compiling() or _compat.checkpoints_in_forward(GradientCheckpointingLayer) or not torch.is_grad_enabled():
        return forward
    layers = list(checkpointed_layers(base))
    return functools.partial(trying_first, _recomputed, layers, forward) if layers else forward


def _run(program: Program, layer: Any, fusing: Fusing | None, others: list[Any], *args: Any) -> Any:
    return program.run(
        layer, fusing if fusing is None or torch.is_grad_enabled() else Fusing(fusing.request), (*args, *others)
    )


def _kind(pair: tuple[Any, ...], x: Tensor) -> Any:
    """The width of rotary tables that the fused operation takes."""
    if len(pair) != 2 or type(cos := pair[0]) is not Tensor or type(sin := pair[1]) is not Tensor:
        return tuple
    shape = cos.shape
    fits = len(shape) == 3 == x.ndim and shape == sin.shape and shape[1] == x.shape[1] and shape[0] in (1, x.shape[0])
    return shape[2] if fits and cos.dtype is sin.dtype and not (cos.requires_grad or sin.requires_grad) else tuple


@stored_as("gelu")
def gelu_forward(forward: Wrapper, activation: nn.Module, /, input: Tensor) -> Tensor:
    """GPT-2 spells GELU's tanh form out in eight operations, and torch has it as one."""
    if not is_compiling() and not remembered(activation, _is_gelu):
        return forward(activation, input)
    return nn.functional.gelu(input, approximate="tanh")


def _is_gelu(activation: nn.Module) -> bool:
    return may_replace(activation) and activation_of(activation) == "gelu_tanh"
