"""Whether a caller that has plain code of its own should hand a layer's parts to a backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import get_tracing_state
from ..backends import registry
from ..backends.kernels.observers import saving_is_hooked, unobserved
from ._checks import autocast_is_on, is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)


def fusing_backend(operation: str, request: str | None, x: Tensor, other: Tensor) -> str | None:
    """The backend for a caller that has plain code of its own, or None if that should run.

    `x` is the operation's first argument, `other` its weight or table, and `request` the backend asked for.
    """
    if is_transformed() or get_tracing_state() or x.is_nested:
        return None
    width = x.shape[-1]
    dtype = x.dtype if other.dtype != torch.float64 else other.dtype
    features = () if type(x) in _PLAIN and type(other) in _PLAIN else ("tensor_subclass",)
    return registry.name_if_any((operation, x.device, dtype, width, width), features, request)


def layer_backend(request: str | None, x: Tensor, tables: Sequence[Tensor], parameters: Sequence[Any]) -> Any:
    """The backend that runs a training layer on `x` [B, T, C] by `open_layer` and `close_layer`, or None.

    `tables` are its rotary ones, and `parameters` all that it has. Each is None, or must train.
    """
    if not (torch.is_grad_enabled() and unobserved(x, *tables)) or saving_is_hooked():
        return None
    device, dtype = x.device, x.dtype
    if autocast_is_on(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        return None
    for it in tables:
        if it.requires_grad or it.dtype is not dtype or it.device != device:
            return None
    for it in parameters:
        if it is not None and not (
            type(it) in _PLAIN and it.requires_grad and it.dtype is dtype and it.device == device
        ):
            return None
    width = max(x.shape[-1], tables[0].shape[-1])
    name = registry.name_if_any(("open_layer", device, dtype, width, width), (), request)
    return None if name is None else registry.named(name)
