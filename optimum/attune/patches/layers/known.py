"""Recognises the code of transformers that the fused operations are known to equal.

A function is known by where it is defined and by the names that it uses, so that a class which inherits it is
covered, and one that overrides it, or a release that rewrites it, is not.
"""

import functools
import inspect
from enum import Enum, auto
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import _get_current_function_mode_stack
from transformers import activations

ROTARY = "apply_rotary_pos_emb"
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3")
_HOMES = frozenset(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES)
# They rename an argument, checkpoint a layer, and route calls to kernels from the Hub.
_DECORATOR_HOMES = ("transformers.utils.deprecation", "transformers.modeling_layers", "kernels.")
_IDLE_MODES = ("torch.utils._device", "optimum.attune.")


class Kind(Enum):
    NORM = auto()
    OFFSET_NORM = auto()  # Gemma's
    MLP = auto()
    JOINED_MLP = auto()  # Phi-3's
    ATTENTION = auto()
    LAYER = auto()
    DROPOUT_LAYER = auto()  # Phi-3's
    SANDWICH_LAYER = auto()  # a norm on both sides of each branch, from Gemma 2 on


NORMS = (Kind.NORM, Kind.OFFSET_NORM)
MLPS = (Kind.MLP, Kind.JOINED_MLP)
LAYERS = (Kind.LAYER, Kind.DROPOUT_LAYER, Kind.SANDWICH_LAYER)
_KINDS = {
    "dtype to torch float32 pow mean rsqrt variance_epsilon weight": Kind.NORM,
    "_norm float weight type_as": Kind.OFFSET_NORM,
    "down_proj act_fn gate_proj up_proj": Kind.MLP,
    "gate_up_proj chunk activation_fn down_proj": Kind.JOINED_MLP,
    "input_layernorm self_attn post_attention_layernorm mlp": Kind.LAYER,
    "input_layernorm self_attn resid_attn_dropout post_attention_layernorm mlp resid_mlp_dropout": Kind.DROPOUT_LAYER,
    "input_layernorm self_attn post_attention_layernorm pre_feedforward_layernorm mlp post_feedforward_layernorm": (
        Kind.SANDWICH_LAYER
    ),
}
_USUAL_ATTENTION = frozenset(
    (
        f"shape head_dim q_proj k_proj v_proj view transpose {ROTARY} update layer_idx ALL_ATTENTION_FUNCTIONS "
        "get_interface config _attn_implementation eager_attention_forward training attention_dropout scaling reshape "
        "contiguous o_proj"
    ).split()
)
# The window, which Mistral reads by `getattr`, reaches our attention through the mask.
_UNDERSTOOD_EXTRAS = frozenset({"q_norm", "k_norm", "attn_logit_softcapping", "sliding_window", "getattr"})
_ACTIVATIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.GELUActivation: "gelu",
}
_BYPASSED_CLASSES: tuple[type[nn.Module], ...] = (nn.Linear, *_ACTIVATIONS)
# None for a class whose `forward` was already replaced when this file was imported.
_OWN_FORWARDS = {
    kind: kind.forward if getattr(kind.forward, "__globals__", None) is vars(inspect.getmodule(kind)) else None
    for kind in _BYPASSED_CLASSES
}


@functools.cache
def kind_of(forward: Any) -> Kind | None:
    """What a class's `forward` computes."""
    names = _names(forward)
    return Kind.ATTENTION if ROTARY in names.split() else _KINDS.get(names)


@functools.cache
def attention_extras(forward: Any) -> frozenset[str] | None:
    """What an attention with three projections does besides the usual, by name. None if that is not all understood."""
    names = frozenset(_names(forward).split())
    extras = names - _USUAL_ATTENTION
    return extras if names >= _USUAL_ATTENTION and extras <= _UNDERSTOOD_EXTRAS else None


def is_bare(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _has_any_global_hook())


def has_own_norm(norm: nn.Module) -> bool:
    """Whether the helper that Gemma's norm calls was changed."""
    return "_norm" in vars(norm) or _names(getattr(type(norm), "_norm", None)) != "torch rsqrt pow mean eps"


def activation_of(module: object) -> str | None:
    kind: Any = type(module)
    return _ACTIVATIONS[kind] if kind in _ACTIVATIONS and kind.forward is _OWN_FORWARDS[kind] else None


def linear_is_stock() -> bool:
    """Whether a bare `nn.Linear` only multiplies. Fake quantisation, for one, may change them all at once."""
    is_torchs = nn.Linear.forward is _OWN_FORWARDS[nn.Linear] and nn.functional.linear is torch._C._nn.linear
    return is_torchs and not calls_are_intercepted()


def calls_are_intercepted() -> bool:
    """Whether a `TorchFunctionMode` is open, other than ours, which only count, and torch's default device."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_function_stack():
        return False
    return not all(type(mode).__module__.startswith(_IDLE_MODES) for mode in _get_current_function_mode_stack())


def homes(function: object) -> list[str]:
    """Where a function and all that it wraps are defined. A wrapper copies `__module__`, but keeps its own globals."""
    inner = getattr(function, "__wrapped__", None)
    return [getattr(function, "__globals__", {}).get("__name__", ""), *(() if inner is None else homes(inner))]


@functools.cache
def is_half_rotation(rotary: Any, rotate_half: Any) -> bool:
    """Whether a model's file pairs channel i with i + R/2."""
    known = ("unsqueeze rotate_half", "unsqueeze shape torch cat rotate_half")
    return _names(out_of_module(rotary)) in known and _names(rotate_half) == "shape torch cat"


def out_of_module(function: Any) -> Any:
    """The `kernels` package wraps some of a file's functions in modules."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def handed_on(forward: Any) -> frozenset[str]:
    """The arguments that a layer gives its attention by name."""
    code = forward.__code__
    return frozenset(code.co_varnames[2 : code.co_argcount])


def _names(function: Any) -> str:
    """Empty unless it is defined in a family's file, under known decorators only."""
    if not isinstance(function, FunctionType):
        return ""
    home = function.__globals__.get("__name__", "")
    if home.startswith(_DECORATOR_HOMES):
        return _names(getattr(function, "__wrapped__", None))
    return " ".join(function.__code__.co_names) if home in _HOMES else ""
