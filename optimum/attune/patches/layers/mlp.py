"""Gated feed-forward networks that equal `ops.glu` between their projections."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import _compat
from ...ops._checks import autocast_is_on
from ...ops._fusing import fusing_backend
from ...ops._glu import ACTIVATIONS, glu
from ..foreign import calls_are_intercepted, has_hooks
from ..probe import agree, noise, probe, stand_in, widths
from .parts import Fusing, may_replace
from .projection import Projection

# The gate, the up and the down. Without an up, the first gives the gate and then the up.
_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", None, "down_proj"))


class MlpPlan(NamedTuple):
    gate: Projection
    up: Projection | None
    down: Projection
    act: Any
    activation: str

    def run(self, mlp: Any, x: Tensor, fusing: Fusing | None) -> Tensor:
        gate, up = self.gate(x), None if self.up is None else self.up(x)
        backend = fusing and fusing_backend("glu", fusing.request, gate, gate if up is None else up)
        if not backend or (up is not None and (up.dtype != gate.dtype or up.shape != gate.shape)):
            if up is None:
                gate, up = gate.chunk(2, dim=-1)
            return self.down(self.act.forward(gate) * up)
        if (weight := _trained_weight(self.down, gate)) is not None:
            return glu(gate, up, weight, activation=self.activation, backend=backend)
        return self.down(glu(gate, up, activation=self.activation, backend=backend))


def _trained_weight(projection: Projection, x: Tensor) -> Tensor | None:
    """The weight in the dtype of `x`, if it trains and the projection does nothing but multiply by it in that dtype."""
    if not torch.is_grad_enabled() or calls_are_intercepted() or (weights := projection.weights()) is None:
        return None
    weight, bias = weights
    if type(weight) not in (nn.Parameter, Tensor) or not weight.requires_grad or bias is not None:
        return None
    if _compat.is_any_autocast_enabled() and autocast_is_on(x.device.type):
        return weight.to(x.dtype) if torch.get_autocast_dtype(x.device.type) == x.dtype else None
    return weight if weight.dtype == x.dtype else None


def plan_mlp(mlp: Any) -> MlpPlan | None:
    parts = mlp._modules
    for names in _NAMINGS:
        others = parts.keys() - set(names)
        if len(others) == 1 and parts.keys() >= set(filter(None, names)):
            act = parts[others.pop()]
            activation = None if act is None or has_hooks(act) or not may_replace(act) else activation_of(act)
            if activation is not None and _is_gated(mlp):
                gate, up, down = (name and Projection(parts[name]) for name in names)
                return MlpPlan(gate, up, down, act, activation)  # type: ignore[arg-type]
    return None


@probe
def activation_of(module: Any) -> str | None:
    twin, x = stand_in(module), 2 * noise(64)
    return next((name for name, ours in ACTIVATIONS.items() if agree(twin.forward, ours, twin, x)), None)


@probe
def _is_gated(mlp: Any) -> bool:
    twin = stand_in(mlp)
    parts = twin._modules
    names = next(it for it in _NAMINGS if it[0] in parts)
    (act,) = (parts[name] for name in parts.keys() - set(names))
    gate, up, down = (name and Projection(parts[name]) for name in names)
    ours = functools.partial(MlpPlan(gate, up, down, act, "").run, twin, fusing=None)  # type: ignore[arg-type]
    return agree(twin.forward, ours, twin, noise(2, 3, widths(mlp._modules[names[0]])[0]))  # type: ignore[index]
