"""Norms that equal `ops.rms_norm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._fusing import fusing_backend
from ...ops._rms_norm import rms_norm
from ..probe import agree, noise, probe, stand_in
from .parts import Fusing, Part, parameter


class NormPlan(NamedTuple):
    eps: float
    unit_offset: bool

    def run(self, norm: Any, x: Tensor, fusing: Fusing | None) -> Tensor:
        swaps = x.ndim == 4 and not x.is_contiguous()  # Gemma 3 norms its heads after it has put them first.
        if fusing and (found := self.fused(norm, x.transpose(1, 2) if swaps else x, None, fusing)):
            return found[0].transpose(1, 2) if swaps else found[0]
        return type(norm).forward(norm, x)

    def fused(self, norm: Any, x: Tensor, residual: Tensor | None, fusing: Fusing) -> tuple[Tensor, Tensor] | None:
        weight = parameter(norm, "weight")
        if weight.shape != x.shape[-1:] or (residual is not None and residual.shape != x.shape):
            return None
        if (backend := fusing_backend("rms_norm", fusing.request, x, weight)) is None:
            return None
        return rms_norm(x, weight, residual, eps=self.eps, unit_offset=self.unit_offset, backend=backend)


def add_and_norm(norm: Part | None, x: Tensor, residual: Tensor | None, fusing: Fusing | None) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    if fusing and norm and norm.plan and (found := norm.plan.fused(norm.module, x, residual, fusing)):
        return found
    stream = x if residual is None else residual + x
    return stream if norm is None else norm(stream, None), stream


def plan_norm(module: Any) -> NormPlan | None:
    weight = getattr(module, "weight", None)
    return _recognised(module) if not module._modules and isinstance(weight, Tensor) and weight.ndim == 1 else None


@probe
def _recognised(norm: Any) -> NormPlan | None:
    twin = stand_in(norm)
    x = noise(2, 3, len(twin.weight))
    for eps in (it for it in vars(norm).values() if type(it) is float):
        for plan in (NormPlan(eps, False), NormPlan(eps, True)):

            def ours(x: Tensor, plan: NormPlan = plan) -> Tensor:
                return rms_norm(x, twin.weight, **plan._asdict(), backend="reference")[0]

            if agree(twin.forward, ours, twin, x):
                return plan if _rounds_alike(twin, ours, x) else None
    return None


@torch.no_grad()
def _rounds_alike(twin: Any, ours: Any, x: Tensor) -> bool:
    """Norms that agree in float32 still differ in where they round, and so in their dtype under mixed precision."""
    x = x.bfloat16()
    if twin.forward(x).dtype != ours(x).dtype:
        return False
    twin.weight = twin.weight.bfloat16()
    return bool((twin.forward(x) != ours(x)).float().mean() < 0.05)
