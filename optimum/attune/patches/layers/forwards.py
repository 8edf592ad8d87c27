"""The methods that stand in for a layer's and its parts'. Each runs the class's own unless a backend fuses the call."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...backends.registry import _open_blocks, requested_name
from ...ops._checks import autocast_is_on
from ...ops._fusing import can_fuse_on, fusing_backend
from ...ops._glu import glu
from ...ops._rms_norm import rms_norm
from ..attention.replay import request_for
from ..binding import bind, is_bound, unbind
from .halves import in_halves
from .known import LAYERS, MLPS, NORMS, Kind, activation_of, handed_on, has_hooks, is_bare, kind_of, linear_is_stock
from .rewiring import redecorated, with_fused_rotary, with_rolled_rotary

CHOICE = "_attune_layers"  # the attribute that holds a module's Choice


@dataclass
class Choice:
    """Shared by a layer and its parts. The layer looks for a backend on each call, which spares its parts the search.

    Under torch.compile nothing is fused here: the compiler fuses the stock code with its neighbours.
    """

    wanted: bool
    tied: str | None  # the backend given to `patch`
    request: str | None = None  # the backend asked for in the layer's latest call
    fuses: bool = False  # whether there was one for that call
    was_asked: bool = False  # whether any call has asked for a backend, and so may be recomputed on it
    idle_on: torch.device | None = None  # a device that has none, where the search is not repeated


_OFF = Choice(wanted=False, tied=None)  # After `unpatch`, a wrapper that was added later may still call our method.


def layer_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    if is_compiling() or (args and layer.__dict__.get(CHOICE, _OFF).idle_on == args[0].device and not _open_blocks):
        return forward(layer, *args, **kwargs)
    return _with_fused_body(forward)(layer, *args, **kwargs)


@functools.cache
def _with_fused_body(forward: Any) -> Any:
    if (kind := kind_of(forward)) not in LAYERS:
        return forward
    stock = inspect.unwrap(forward)
    body = functools.partial(_layer_body, stock, kind, handed_on(stock))
    return redecorated(forward, functools.update_wrapper(body, stock))


def _layer_body(stock: Any, kind: Kind | None, named: frozenset[str], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    choice = layer.__dict__.get(CHOICE, _OFF)
    if not args or not choice.wanted:
        return stock(layer, *args, **kwargs)
    x = args[0]
    request = choice.request = _request(layer, choice, kwargs)
    choice.fuses = fusing_backend("rms_norm", request, x, x) is not None
    choice.was_asked |= request != choice.tied
    idle_on = None if choice.fuses or choice.was_asked or can_fuse_on(x.device, request) else x.device
    if idle_on != choice.idle_on:
        _set_idle(layer, choice, idle_on)
    if not choice.fuses or len(args) > 1 or not kwargs.keys() >= named:
        return stock(layer, *args, **kwargs)

    if torch.is_grad_enabled() and (out := in_halves(layer, kind, x, kwargs, request, PART_FORWARDS)) is not None:
        return out
    parts = layer._modules
    normed, stream = _add_and_norm(parts["input_layernorm"], x, None)
    branch = parts["self_attn"](hidden_states=normed, **kwargs)[0]
    if kind is Kind.SANDWICH_LAYER:
        branch = parts["post_attention_layernorm"](branch)
        normed, stream = _add_and_norm(parts["pre_feedforward_layernorm"], branch, stream)
        return stream + parts["post_feedforward_layernorm"](parts["mlp"](normed))
    if kind is Kind.DROPOUT_LAYER:
        branch = parts["resid_attn_dropout"](branch)
    normed, stream = _add_and_norm(parts["post_attention_layernorm"], branch, stream)
    branch = parts["mlp"](normed)
    return stream + (parts["resid_mlp_dropout"](branch) if kind is Kind.DROPOUT_LAYER else branch)


def _set_idle(layer: nn.Module, choice: Choice, device: torch.device | None) -> None:
    """While a layer is idle its parts are stock: even a method that only hands on costs a tiny model 2%.

    On a CPU the attention keeps ours, for its shorter rotary embedding.
    """
    choice.idle_on = device
    for part in layer.modules():
        if vars(part).get(CHOICE) is choice and (ours := PART_FORWARDS.get(kind_of(type(part).forward))):
            if device is None or (device.type == "cpu" and ours is attention_forward):
                bind(part, {"forward": ours}, ExitStack())
            elif is_bound(part, "forward", ours):
                unbind(part, {"forward": ours})


def _request(layer: nn.Module, choice: Choice, kwargs: dict[str, Any]) -> str | None:
    """A checkpointed layer must save the same tensors when it runs again, after a `use_backend` block has closed."""
    if choice.tied is not None:
        return choice.tied
    if torch.is_grad_enabled() or layer.training:
        return request_for(layer, kwargs.get("attention_mask")).backend
    return requested_name()


def _add_and_norm(norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    """A norm that anything watches or wraps is called as a module, with the sum."""
    is_alone = getattr(vars(norm).get("forward"), "func", None) is norm_forward and not has_hooks(norm)
    if is_alone and (residual is None or residual.shape == x.shape) and (found := _fused_norm(norm, x, residual)):
        return found
    stream = x if residual is None else residual + x
    return norm(stream), stream


def norm_forward(norm: Any, *args: Any, **kwargs: Any) -> Any:
    if norm.__dict__.get(CHOICE, _OFF).fuses and not is_compiling() and len(args) == 1 and not kwargs:
        x = args[0]
        swaps = x.ndim == 4 and not x.is_contiguous()  # Gemma 3 norms its heads after it has put them first.
        if found := _fused_norm(norm, x.transpose(1, 2) if swaps else x, None):
            return found[0].transpose(1, 2) if swaps else found[0]
    return type(norm).forward(norm, *args, **kwargs)


def _fused_norm(norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor] | None:
    kind, weight = kind_of(type(norm).forward), norm.weight
    if kind not in NORMS or weight.shape != x.shape[-1:]:
        return None
    if (backend := fusing_backend("rms_norm", norm._attune_layers.request, x, weight)) is None:
        return None
    if kind is Kind.NORM:
        return rms_norm(x, weight, residual, eps=norm.variance_epsilon, backend=backend)
    return rms_norm(x, weight, residual, eps=norm.eps, unit_offset=True, backend=backend)


def attention_forward(attention: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(attention).forward
    choice = attention.__dict__.get(CHOICE, _OFF)
    if choice.wanted and not is_compiling():
        if not choice.fuses:
            forward = with_rolled_rotary(forward)
        elif kind_of(forward) is Kind.ATTENTION:
            forward = with_fused_rotary(forward, choice.request)
    return forward(attention, *args, **kwargs)


def mlp_forward(mlp: Any, *args: Any, **kwargs: Any) -> Any:
    stock = type(mlp).forward
    if (choice := mlp.__dict__.get(CHOICE, _OFF)).fuses and not is_compiling() and len(args) == 1 and not kwargs:
        kind, parts, x = kind_of(stock), mlp._modules, args[0]
        act = activation_in(mlp)
        if kind in MLPS and (activation := activation_of(act)) and is_bare(act):
            if kind is Kind.JOINED_MLP:
                return _gated(parts["gate_up_proj"](x), None, act, activation, parts["down_proj"], choice.request)
            gate, up = parts["gate_proj"](x), parts["up_proj"](x)
            return _gated(gate, up, act, activation, parts["down_proj"], choice.request)
    return stock(mlp, *args, **kwargs)


def activation_in(mlp: nn.Module) -> Any:
    parts = mlp._modules
    return parts.get("act_fn", parts.get("activation_fn"))


def _gated(gate: Tensor, up: Tensor | None, act: Any, activation: str, down: Any, request: str | None) -> Tensor:
    backend = fusing_backend("glu", request, gate, gate if up is None else up)
    if backend is None or (up is not None and (up.dtype != gate.dtype or up.shape != gate.shape)):
        if up is None:
            gate, up = gate.chunk(2, dim=-1)
        return down(act(gate) * up)
    if (weight := _plain_weight(down, gate)) is not None:
        return glu(gate, up, weight, activation=activation, backend=backend)
    return down(glu(gate, up, activation=activation, backend=backend))


def _plain_weight(projection: nn.Module, x: Tensor) -> Tensor | None:
    """The weight in the dtype of `x`, if it trains and the module does nothing but multiply by it in that dtype."""
    if type(projection) is not nn.Linear or not torch.is_grad_enabled() or not is_bare(projection):
        return None
    # Quicker than the attributes, but FSDP1 and replicas keep their tensors elsewhere.
    held: dict[str, Any] = projection._parameters
    are_held = "weight" in held and "bias" in held
    weight, bias = (held["weight"], held["bias"]) if are_held else (projection.weight, projection.bias)
    if type(weight) not in (nn.Parameter, Tensor) or not weight.requires_grad or bias is not None:
        return None
    if not linear_is_stock():
        return None
    if torch._C._is_any_autocast_enabled() and autocast_is_on(x.device.type):
        return weight.to(x.dtype) if torch.get_autocast_dtype(x.device.type) == x.dtype else None
    return weight if weight.dtype == x.dtype else None


def gelu_forward(activation: nn.Module, input: Tensor) -> Tensor:
    """GPT-2 spells GELU's tanh form out in eight operations, and torch has it as one."""
    return nn.functional.gelu(input, approximate="tanh")


PART_FORWARDS: dict[Kind | None, Callable[..., Any]] = {
    **dict.fromkeys(NORMS, norm_forward),
    **dict.fromkeys(MLPS, mlp_forward),
    Kind.ATTENTION: attention_forward,
}
