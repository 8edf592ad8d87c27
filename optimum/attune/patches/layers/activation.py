"""Activations that equal one of `ops.glu`'s, alone or as a gate, and the linear layer that follows them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ...ops._checks import autocast_is_on
from ...ops._fusing import fusing_backend
from ...ops._glu import ACTIVATIONS, glu
from ..foreign import calls_are_intercepted, operations_are_watched
from ..probe import agree, noise, probe, stand_in
from .builder import Builder
from .parts import Fusing, parameter

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_.default,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "gelu": torch.ops.aten.gelu_.default,
    "relu": torch.relu_,
}


@dataclass(frozen=True)
class _Activation:
    """An instruction's function. With `gated` and no `up`, `gate` holds both."""

    module: Any
    name: str
    gated: bool = False
    down: Any = None  # a plain Linear

    def __call__(self, fusing: Fusing | None, gate: Tensor, up: Tensor | None) -> Tensor:
        down, name = self.down, self.name
        # torch has most plain activations as one kernel too.
        is_worth = self.gated or name == "relu2"
        backend = fusing and is_worth and fusing_backend("glu", fusing.request, gate, gate if up is None else up)
        if not backend or (up is not None and (up.dtype != gate.dtype or up.shape != gate.shape)):
            if self.gated and up is None:
                gate, up = gate.chunk(2, dim=-1)
            hidden = self.module.forward(gate) if up is None else self.module.forward(gate) * up
        elif down is not None and (weight := _trained_weight(down, gate)) is not None:
            return glu(gate, up, weight, activation=name, gated=self.gated, backend=backend)
        else:
            hidden = glu(gate, up, activation=name, gated=self.gated, backend=backend)
        return hidden if down is None else down.forward(hidden)

    def overwriting(self, fusing: Fusing | None, gate: Tensor, up: None) -> Tensor:
        """In inference a layer's widest tensor need not exist twice. A torch mode may have kept it, though."""
        if not fusing or torch.is_grad_enabled() or operations_are_watched() or type(gate) is not Tensor:
            return self(fusing, gate, up)
        hidden = _IN_PLACE[self.name](gate)
        return hidden if self.down is None else self.down.forward(hidden)

    def emit(self, builder: Builder, gate: int, up: int) -> int:
        down = self.down
        parameters = [builder.none if down is None else builder.parameter(down, it) for it in ("weight", "bias")]
        label = "gated activation" if self.gated else "activation"
        overwriting = self.overwriting if self.name in _IN_PLACE and not self.gated else None
        step = "glu", parameters, self.name, self.gated
        return builder.emit(self, (gate, up), step, label=label, overwriting=overwriting)


def _trained_weight(linear: nn.Linear, x: Tensor) -> Tensor | None:
    """The weight in the dtype of `x`, if it trains and the layer does nothing but multiply by it in that dtype."""
    if not torch.is_grad_enabled() or calls_are_intercepted():
        return None
    weight = parameter(linear, "weight")
    if type(weight) not in (nn.Parameter, Tensor) or not weight.requires_grad or parameter(linear, "bias") is not None:
        return None
    if _compat.is_any_autocast_enabled() and autocast_is_on(x.device.type):
        return weight.to(x.dtype) if torch.get_autocast_dtype(x.device.type) == x.dtype else None
    return weight if weight.dtype == x.dtype else None


def emit_activation(builder: Builder, module: nn.Module, x: int) -> int | None:
    name = activation_of(module)
    return None if name is None else _Activation(module, name).emit(builder, x, builder.none)


def emit_half(builder: Builder, x: int, index: int) -> int:
    return builder.emit(_first_half if index == 0 else _second_half, [x])


def emit_product(builder: Builder, first: int, second: int) -> int:
    for activated, up in ((first, second), (second, first)):
        maker = builder.maker(activated)
        if maker is None or type(plain := maker.function) is not _Activation or plain.gated or plain.down is not None:
            continue
        gate = maker.inputs[0]
        halves: Any = builder.maker(gate), builder.maker(up)
        if [it and it.function for it in halves] == [_first_half, _second_half] and halves[0].inputs == halves[
            1
        ].inputs:
            gate, up = halves[0].inputs[0], builder.none
        return replace(plain, gated=True).emit(builder, gate, up)
    return builder.emit(_product, (first, second))


def emit_with_linear(builder: Builder, linear: nn.Module, x: int) -> int | None:
    """If `x` is an activation's result, both as one instruction, so that `x` need not be kept for the backward pass."""
    maker = builder.maker(x)
    if maker is not None and type(before := maker.function) is _Activation and before.down is None:
        return replace(before, down=linear).emit(builder, *maker.inputs)
    return None


def _product(fusing: Fusing | None, first: Tensor, second: Tensor) -> Tensor:
    return first * second


def _first_half(fusing: Fusing | None, x: Tensor) -> Tensor:
    return x.chunk(2, dim=-1)[0]


def _second_half(fusing: Fusing | None, x: Tensor) -> Tensor:
    return x.chunk(2, dim=-1)[1]


def activation_of(module: nn.Module) -> str | None:
    return None if module._modules or module._parameters or module._buffers else _recognised(module)


@probe
def _recognised(module: Any) -> str | None:
    twin, x = stand_in(module), 2 * noise(64)
    return next((name for name, ours in ACTIVATIONS.items() if agree(twin.forward, ours, twin, x)), None)
