"""Whether a caller that has plain code of its own should hand a layer's parts to a backend."""

import torch
from torch import Tensor

from .._compat import get_tracing_state
from ..backends import registry
from ._checks import is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)


def fusing_backend(
    operation: str, request: str | None, x: Tensor, other: Tensor, features: tuple[str, ...] = ()
) -> str | None:
    """The backend for a caller that has plain code of its own, or None if that should run.

    `x` is the operation's first argument, `other` its weight or table, and `request` the backend asked for.
    """
    if is_transformed() or get_tracing_state() or x.is_nested:
        return None
    width = x.shape[-1]
    dtype = x.dtype if other.dtype != torch.float64 else other.dtype
    features += () if type(x) in _PLAIN and type(other) in _PLAIN else ("tensor_subclass",)
    return registry.name_if_any((operation, x.device, dtype, width, width), features, request)
