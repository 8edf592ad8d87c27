"""Others' ways to compute the recurrences. Each function returns the call that computes the output."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Unavailable
from .recurrence_problem import Recur

FLA = "flash-linear-attention"
_FLA_NAMES = {"wkv4": "rwkv4", "wkv6": "rwkv6", "gsa": "gsa", "gated_delta_rule": "gated_delta_rule"}


def fla_function(kind: str, operation: str) -> Callable[..., Any]:
    if importlib.util.find_spec("fla") is None:
        raise Unavailable(f"{FLA} is not installed")
    name = _FLA_NAMES[operation]
    return getattr(importlib.import_module(f"fla.ops.{name}"), f"{kind}_{name}")


def fla(operation: str, inputs: Sequence[Tensor]) -> Recur:
    if operation != "wkv4":
        chunked = fla_function("chunk", operation)
        return lambda: chunked(*inputs)[0]
    k, v, parameter, u = inputs
    state = k.new_zeros(len(k), 3, 1, k.shape[2])
    state[:, 2] = -1e38
    recurrent = fla_function("fused_recurrent", operation)
    return lambda: recurrent(parameter, u, k, v, state)[0]


def transformers_loop(operation: str, inputs: Sequence[Tensor]) -> Recur:
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    k, v, parameter, u = inputs
    return lambda: rwkv_linear_attention_cpu(parameter, u, k, v)[0]


def _read(queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, before_update: bool = False) -> Tensor:
    """Linear attention. `decay` is `[B, T, H, K, 1]` or `[B, T, H, 1, V]`."""
    state = keys.new_zeros(len(keys), *keys.shape[2:], values.shape[3])
    outs = []
    # unbind, since the backward of indexing would make a whole gradient for each token.
    rows = (x.unbind(1) for x in (queries[..., None, :], keys[..., None], values[..., None, :], decay))
    for query, key, value, factor in zip(*rows, strict=True):
        previous, state = state, torch.addcmul(state * factor, key, value)
        outs.append(query @ (previous if before_update else state))
    return torch.stack(outs, dim=1).squeeze(-2)


def token_loop(operation: str, inputs: Sequence[Tensor]) -> Recur:
    """Plain PyTorch, with all that does not need the state taken out of the loop."""
    scale = inputs[0].shape[3] ** -0.5

    def wkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
        past = _read(r, k, v, w.exp()[..., None], before_update=True)
        return scale * (past + (r * u * k).sum(-1, keepdim=True) * v)

    def gsa(q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor) -> Tensor:
        decay = g.exp()
        return _read(_read(scale * q, k, s, decay[..., None, :]).softmax(-1), s, v, decay[..., None])

    return lambda: {"wkv6": wkv6, "gsa": gsa}[operation](*inputs)
