"""Norms that equal `ops.rms_norm` or `ops.layer_norm`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _compat
from ...backends import devices
from ...ops._fusing import fusing_backend
from ...ops._layer_norm import layer_norm
from ...ops._rms_norm import rms_norm
from ..probe import agree, noise, probe, stand_in
from .builder import Builder
from .parts import Fusing, parameter

_KINDS = ("rms", "once", "offset", "layer")  # as `Step` names them


class NormPlan(NamedTuple):
    eps: float
    kind: str
    has_bias: bool
    is_torchs: bool  # Its LayerNorm is one kernel already, and autocast widens it.

    def run(self, norm: Any, fusing: Fusing | None, x: Tensor) -> Tensor:
        swaps = x.ndim == 4 and not x.is_contiguous()  # Gemma 3 norms its heads after it has put them first.
        if (
            fusing
            and not self.is_torchs
            and (found := self.fused(norm, fusing, x.transpose(1, 2) if swaps else x, None))
        ):
            return found[0].transpose(1, 2) if swaps else found[0]
        return self.plain(norm, x)

    def plain(self, norm: Any, x: Tensor) -> Tensor:
        """Stock's bits. On one token the time goes to dispatching, so one call does the work of seven."""
        is_token = self.kind == "rms" and x.shape[1:2] == (1,) and not torch.is_grad_enabled()
        if is_token and devices.norms_step_by_step(x) and not _compat.is_any_autocast_enabled():
            return parameter(norm, "weight") * torch.rms_norm(x, x.shape[-1:], None, self.eps)
        return type(norm).forward(norm, x)

    def fused(self, norm: Any, fusing: Fusing, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor] | None:
        weight = parameter(norm, "weight")
        if weight.shape != x.shape[-1:] or (residual is not None and residual.shape != x.shape):
            return None
        backend = fusing_backend("layer_norm" if self.kind == "layer" else "rms_norm", fusing.request, x, weight)
        bias = parameter(norm, "bias") if self.has_bias else None
        return None if backend is None else self.compute(x, weight, bias, residual, backend)

    def compute(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, backend: str) -> tuple[Tensor, Tensor]:
        if self.kind == "layer":
            return layer_norm(x, weight, bias, residual, eps=self.eps, autocasts=self.is_torchs, backend=backend)
        unit_offset, rounds_once = self.kind == "offset", self.kind == "once"
        return rms_norm(
            x, weight, residual, eps=self.eps, unit_offset=unit_offset, rounds_once=rounds_once, backend=backend
        )


def _add_and_norm(plan: NormPlan, norm: Any, fusing: Fusing | None, x: Tensor, residual: Any) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    if fusing and (residual is not None or not plan.is_torchs) and (found := plan.fused(norm, fusing, x, residual)):
        return found
    stream = x if residual is None else x + residual
    return plan.plain(norm, stream), stream


def emit_norm(builder: Builder, plan: NormPlan, norm: nn.Module, x: int) -> int:
    """It takes in the sum that comes before it."""
    maker = builder.maker(x)
    adds = maker is not None and maker.step is not None and maker.step.kind == "add"
    parameters = builder.parameter(norm, "weight"), builder.parameter(norm, "bias") if plan.has_bias else builder.none
    out, stream = builder.emit(
        functools.partial(_add_and_norm, plan, norm),
        maker.inputs if adds else (x, builder.none),  # type: ignore[union-attr]
        ("norm", parameters, plan.eps, plan.kind, plan.is_torchs),
        results=2,
        label="norms",
    )
    if adds:
        builder.rename(x, stream)
    return out


def plan_norm(module: Any) -> NormPlan | None:
    weight = getattr(module, "weight", None)
    return _recognised(module) if not module._modules and isinstance(weight, Tensor) and weight.ndim == 1 else None


@probe
def _recognised(norm: Any) -> NormPlan | None:
    twin = stand_in(norm)
    x, has_bias = noise(2, 3, len(twin.weight)), isinstance(getattr(twin, "bias", None), Tensor)
    for eps in (it for it in vars(norm).values() if type(it) is float):
        for plan in (NormPlan(eps, kind, has_bias, isinstance(norm, nn.LayerNorm)) for kind in _KINDS):

            def ours(x: Tensor, plan: NormPlan = plan) -> Tensor:
                return plan.compute(x, twin.weight, twin.bias if has_bias else None, None, "reference")[0]

            if agree(twin.forward, ours, twin, x) and _rounds_alike(twin, ours, x):
                return plan
    return None


@torch.no_grad()
def _rounds_alike(twin: Any, ours: Any, x: Tensor) -> bool:
    """Norms that agree in float32 still differ in where they round, and so in their dtype under mixed precision."""
    x, wide = x.bfloat16(), {name: it for name, it in vars(twin).items() if isinstance(it, Tensor)}
    if twin.forward(x).dtype != ours(x).dtype:
        return False
    vars(twin).update({name: it.bfloat16() for name, it in wide.items()})
    is_alike = bool((twin.forward(x) != ours(x)).float().mean() < 0.05)
    vars(twin).update(wide)
    return is_alike
