"""The layer norm, with a residual added first."""

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation
from ._checks import finite_float
from ._layer_call import backend_for, check_norm_shapes, checked_dtype, widened


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, *, eps: float,
    autocasts: bool = True, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the norm of `x + residual` over the last axis, and that sum: `x` if there is no residual.

    The result is rounded once, to the sum's dtype. With `autocasts` it is float32 under CUDA's autocast, as torch's is.
    """
    dtype = checked_dtype(x=x, weight=weight, bias=bias, residual=residual)
    check_norm_shapes(x, weight, bias, residual)
    wide = autocasts and x.is_cuda and torch.is_autocast_enabled("cuda")
    chosen = backend_for("layer_norm", x, dtype, backend)
    return chosen.layer_norm(x, weight, bias, residual, eps=finite_float("eps", eps), wide=wide)


def _reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *, eps: float, wide: bool
) -> tuple[Tensor, Tensor]:
    stream = x if residual is None else x + residual
    centred = widened(stream) - widened(stream).mean(dim=-1, keepdim=True)
    out = centred / (centred.square().mean(dim=-1, keepdim=True) + eps).sqrt() * weight
    out = out if bias is None else out + bias
    return out if wide else out.to(stream.dtype), stream


registry.declare(Operation("layer_norm", _reference))
