"""The RMS norm, with a residual added first. Dtypes may differ, and are promoted as plain PyTorch would."""

from torch import Tensor

from ..backends import registry
from ..backends.base import Operation
from ._checks import finite_float
from ._layer_call import backend_for, check_norm_shapes, checked_dtype, widened


def rms_norm(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, eps: float, unit_offset: bool = False,
    rounds_once: bool = False, backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the norm of `x + residual` over the last axis, and that sum: `x` if there is no residual.

    As in Llama, the normalised value is rounded to the sum's dtype and then multiplied by `weight`. With `rounds_once`,
    as in OLMo 2, it is multiplied first. With `unit_offset`, as in Gemma, it is multiplied first, and by `1 + weight`.
    """
    dtype = checked_dtype(x=x, weight=weight, residual=residual)
    check_norm_shapes(x, weight, None, residual)
    chosen = backend_for("rms_norm", x, dtype, backend)
    return chosen.rms_norm(
        x, weight, residual, eps=finite_float("eps", eps), unit_offset=unit_offset, rounds_once=rounds_once
    )


def _reference(
    x: Tensor, weight: Tensor, residual: Tensor | None, *, eps: float, unit_offset: bool, rounds_once: bool
) -> tuple[Tensor, Tensor]:
    stream = x if residual is None else x + residual
    wide = widened(stream)
    unit = wide / (wide.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    if unit_offset or rounds_once:
        return (unit * (widened(weight) + unit_offset)).to(stream.dtype), stream
    return unit.to(stream.dtype) * weight, stream


registry.declare(Operation("rms_norm", _reference))
