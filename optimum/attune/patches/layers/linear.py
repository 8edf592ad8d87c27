"""Linear layers, and the low-rank updates of their adapters."""

import functools
from typing import Any

from torch import Tensor, nn

from .activation import emit_with_linear
from .builder import Builder
from .parts import Fusing, parameter
from .projection import LowRank, dequantiser, is_plain_linear


def emit_linear(
    builder: Builder, linear: nn.Module, x: int, update: int | None = None, takes_activation: bool = False
) -> int:
    """`update` is added to the result, and nothing else may read it."""
    if takes_activation and (both := emit_with_linear(builder, linear, x)) is not None:
        return both
    load = dequantiser(linear)
    parameters = [builder.none if load else builder.parameter(linear, "weight"), builder.parameter(linear, "bias")]
    inputs = x, builder.none if update is None else update
    step = None if load and builder.is_token else ("linear", parameters, load)  # One token reads it as it is stored.
    is_bare = update is None and is_plain_linear(linear)
    return builder.emit(functools.partial(_bare_linear if is_bare else _linear, linear), inputs, step)


def emit_low_rank(builder: Builder, adapter: LowRank, x: int) -> int:
    parameters = [builder.parameter(it, "weight") for it in (adapter.down, adapter.up)]
    step = "low_rank", parameters, float(adapter.scale)
    return builder.emit(functools.partial(_low_rank, adapter), [x], step, label="LoRA")


def _linear(linear: nn.Module, fusing: Fusing | None, x: Tensor, update: Tensor | None) -> Tensor:
    return linear.forward(x) if update is None else add_update(fusing, linear.forward(x), update)


def _bare_linear(linear: nn.Module, fusing: Fusing | None, x: Tensor, update: None) -> Tensor:
    return nn.functional.linear(x, parameter(linear, "weight"), parameter(linear, "bias"))


def _low_rank(adapter: LowRank, fusing: Fusing | None, x: Tensor) -> Tensor:
    """The small weights are cast, and not the activations."""
    down, up = (parameter(it, "weight").to(x.dtype) for it in (adapter.down, adapter.up))
    return nn.functional.linear(nn.functional.linear(x, down) * adapter.scale, up)


def add_update(fusing: Any, result: Tensor, update: Tensor) -> Tensor:
    return result + update.to(result.dtype)
