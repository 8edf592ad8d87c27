"""A layer's own attention function: where it is, and whether it computes plain softmax attention."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from ... import _compat
from ...families import family_of
from ...ops import attention
from ..probe import agree, noise, probe, stand_in

_NAMED_AS_ATTENTION = re.compile("Attention|Attn|MLA")
_KNOWN_OPTIONS = {"dropout", "is_causal", "position_bias", "s_aux", "scaling", "sinks", "sliding_window", "softcap"}
_POSITIONAL_ARGUMENTS = 5  # module, query, key, value, mask
_TOKENS = 5


class Eager(NamedTuple):
    function: Callable[..., Any]
    difference: str | None  # from plain softmax attention


def interface_file(kind: type) -> dict[str, Any] | None:
    """The namespace of the first file that gives the class a `forward` and knows the attention interface."""
    files = (vars(sys.modules.get(it.__module__, object)) for it in kind.__mro__ if "forward" in vars(it))
    return next((it for it in files if isinstance(it.get("ALL_ATTENTION_FUNCTIONS"), AttentionInterface)), None)  # type: ignore[misc]


def calls_interface(module: nn.Module) -> bool:
    """By its looks. A layer that does not after all still gets a mask that it can use, and `stats` counts no call."""
    fields, kind = vars(module), type(module)
    if not isinstance(fields.get("config"), PreTrainedConfig) or isinstance(module, PreTrainedModel):
        return False
    looks_it = "is_causal" in fields or any(_NAMED_AS_ATTENTION.search(it.__name__) for it in kind.__mro__)
    return looks_it and kind.__name__ not in family_of(kind).own_attention and interface_file(kind) is not None


@functools.cache
def default_implementation(kind: type) -> str:
    """The one that transformers would choose for the models of the class's file."""
    if (file := interface_file(kind)) is None:
        return "sdpa"
    models = [it for it in file.values() if isinstance(it, type) and issubclass(it, PreTrainedModel)]
    found = {_compat.default_implementation(it) for it in models if it.__module__ == file["__name__"]}
    return "sdpa" if "sdpa" in found else "eager"


def eager_functions(kind: type) -> list[Callable[..., Any]]:
    """Those of the class's file. One that is named for its sort of layer, as `vision_...`, comes first."""
    found = {
        name: it
        for name, it in (interface_file(kind) or {}).items()
        if isinstance(it, FunctionType) and "eager" in name and "attention" in name
    }
    order = sorted(found, key=lambda name: (name.partition("_")[0] not in kind.__name__.lower(), len(name)))
    return [found[name] for name in order]


def eager_difference(layer: nn.Module) -> str | None:
    if not eager_functions(type(layer)):
        return None
    found = eager_of(layer)
    difference = "it cannot be tried" if found is None else found.difference
    return difference and f"its attention function is not plain softmax attention: {difference}"


@probe
def eager_of(layer: Any) -> Eager | None:
    """The first of the file's functions that takes this layer."""
    twin = stand_in(layer, {name: it for name, it in layer.named_children() if type(it) is nn.Dropout}).eval()
    for function in eager_functions(type(layer)):
        parameters = list(inspect.signature(function).parameters.values())[_POSITIONAL_ARGUMENTS:]
        if extras := {it.name for it in parameters if it.kind is not it.VAR_KEYWORD} - _KNOWN_OPTIONS:
            return Eager(function, f"it takes {', '.join(sorted(extras))}")
        try:
            return Eager(function, None if _is_plain(function, twin) else f"{function.__name__} gives other numbers")
        except AttributeError:  # It is meant for another layer of this file.
            continue
    return None


def _is_plain(function: Callable[..., Any], twin: Any) -> bool:
    sinks, groups = getattr(twin, "sinks", None), getattr(twin, "num_key_value_groups", 1)
    heads, dim = 2 * groups if sinks is None else len(sinks), getattr(twin, "head_dim", 8)
    scale = scale if type(scale := getattr(twin, "scaling", None)) is float else dim**-0.5
    bias = noise(1, 1, _TOKENS, _TOKENS)
    q, k, v = (noise(1, count, _TOKENS, dim, seed=seed) for seed, count in enumerate((heads, *[heads // groups] * 2)))

    def stock(v: Tensor) -> Tensor:
        return function(twin, q, k, v, bias, scaling=scale, dropout=0.0)[0]

    def ours(v: Tensor) -> Tensor:
        tensors = (x.transpose(1, 2) for x in (q, k, v))
        return attention(*tensors, scale=scale, bias=bias, sinks=sinks, backend="reference")

    return agree(stock, ours, twin, v)


def as_eager_fills(out: Tensor, q: Tensor, k: Tensor, v: Tensor, blind: Tensor, scale: float) -> Tensor:
    """Give the queries that see no key what eager attention does. Tensors are `[B, T, H, D]`.

    Its mask swallows their scores, so they weigh all keys alike, and yet the scores get that softmax's gradient.
    A soft cap's slope is taken as 1 there.
    """
    groups = q.shape[2] // k.shape[2]
    mean = v.mean(1, keepdim=True)
    filling = mean.repeat_interleave(groups, 2)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad):
        spread = torch.einsum("bthk,bthv->bhkv", k, (v - mean).detach() * (scale / k.shape[1]))
        first_order = torch.einsum("bthk,bhkv->bthv", q, spread.repeat_interleave(groups, 1))
        filling = filling + (first_order - first_order.detach())
    return torch.where(blind, filling.to(out.dtype), out).contiguous()
