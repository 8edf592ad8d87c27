"""The RMS norm of each head of a linear attention layer's output, times a gate."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation
from ._checks import finite_float
from ._layer_call import backend_for, check_norm_shapes, checked_dtype, widened

GATES: dict[str, Callable[[Tensor], Tensor]] = {"silu": torch.nn.functional.silu, "sigmoid": torch.sigmoid}


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, activation: str, backend: str | None = None
) -> Tensor:
    """The norm of `x` over its last axis, times `weight` and the activated `gate`, rounded once to the dtype of `x`."""
    dtype = checked_dtype(x=x, gate=gate, weight=weight)
    check_norm_shapes(x, weight, None, None)
    if gate.shape != x.shape:
        raise ValueError(f"gate must have the shape of x, {list(x.shape)}, got {list(gate.shape)}")
    if activation not in GATES:
        raise ValueError(f"activation must be one of {', '.join(GATES)}, got {activation!r}")
    chosen = backend_for("gated_norm", x, dtype, backend)
    return chosen.gated_norm(x, gate, weight, eps=finite_float("eps", eps), activation=activation)


def _reference(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, activation: str) -> Tensor:
    wide = widened(x)
    unit = wide * (wide.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    return (unit * weight * GATES[activation](widened(gate))).to(x.dtype)


registry.declare(Operation("gated_norm", _reference))
