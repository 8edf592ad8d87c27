"""A plain training call of `attention_forward` without autograd, for a layer that is one node."""

from typing import Any

import torch
from torch import Tensor, nn

from ...backends.registry import use_backend
from ...ops._attention_step import attention_passes
from ...ops._chain import Passes
from ...ops._checks import autocast_is_on
from ...runtime.mask import Mask
from ..state import STATE
from .forward import OWN, STOCK, exceeds_a_step, step_arguments

_NOT_PLAIN = None, None


def may_have_passes(mask: object) -> bool:
    """Whether it is a mask of ours, and the last layer to ask with it was not refused."""
    return type(mask) is Mask and (mask.passes is None or mask.passes[1] is not None)


def passes_for(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Passes | None:
    """For `[B, T, H, D]` inputs, counted as a call. The mask keeps the answer for the next layer."""
    if type(mask) is not Mask:
        return None
    state: Any = vars(module).get(STATE)
    if state is None or not _is_plain(module, state.settings.get(STOCK), mask, options):
        mask.passes = _NOT_PLAIN
        return None
    autocast = torch.get_autocast_dtype(kind) if autocast_is_on(kind := q.device.type) else None
    scale, backend = options.get("scaling"), state.options.backend
    call = q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, autocast, scale, backend
    if mask.passes is None or mask.passes[0] != call:
        with use_backend(mask.request.backend):  # A recomputation comes after such a block has closed.
            mask.passes = call, _chosen((q, k, v), mask, scale, backend, autocast)
    if (passes := mask.passes[1]) is not None:
        state.counters.took("attention")
    return passes


def _is_plain(module: nn.Module, stock: str | None, mask: Mask, options: dict[str, Any]) -> bool:
    """Whether `attention_forward` would do nothing around its step."""
    if stock in (None, OWN) or mask.request is None or mask.request.weights or options.get("output_attentions"):
        return False
    if mask.built is not None or type(options.get("scaling")) is not float or options.get("dropout"):
        return False
    unshared = mask if mask.shared is None else mask.shared[1]
    if exceeds_a_step(unshared, options):
        return False
    if stock != "sdpa":
        return not unshared.may_blind
    is_causal = options.get("is_causal")
    return not unshared.yields_to_layer or bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _chosen(heads: tuple[Tensor, ...], mask: Mask, scale: Any, backend: str | None, autocast: Any) -> Passes | None:
    if autocast is not None and any(it.dtype is not autocast for it in heads):
        narrow = _chosen(tuple(torch.empty_like(it, dtype=autocast) for it in heads), mask, scale, backend, autocast)
        if narrow is None:
            return None
        return Passes(lambda *wide: narrow.forward(*[it.to(autocast) for it in wide]), narrow.backward)
    sharing = None
    if mask.shared is not None:
        sharing, mask = mask.on(heads[0].device).shared  # type: ignore[misc]
        heads = tuple(it[:, :1].expand(-1, mask.key_count, -1, -1) for it in heads)  # Only their shapes are read.
    query, key, value = (it.transpose(1, 2) for it in heads)
    if (arguments := step_arguments(query, key, mask)) is None:
        return None
    passes = attention_passes(query, key, value, scale=scale, backend=backend, **arguments)
    return passes if passes is None or sharing is None else sharing.around(passes)
