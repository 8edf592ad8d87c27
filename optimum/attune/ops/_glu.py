"""The activation of an MLP, gated or not."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from ..backends import registry
from ..backends.base import Operation
from ._layer_call import backend_for, checked_dtype, widened

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def glu(
    gate: Tensor,
    up: Tensor | None = None,
    down: Tensor | None = None,
    *,
    activation: str,
    gated: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Return `activation(gate) * up`, times the transpose of `down` if it is given. All have one dtype.

    Without `up`, the last axis of `gate` holds the gate and then the up, unless it is not `gated` at all.
    """
    dtype = checked_dtype(gate=gate, up=up, down=down)
    shape = gate.shape
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    is_joined = gated and up is None
    if up is not None and not gated:
        raise ValueError("up must be None if the activation is not gated")
    if not shape or (is_joined and shape[-1] % 2):
        raise ValueError(f"gate must have a last axis, of even size if it holds the up too, got {list(shape)}")
    if up is not None and (up.shape != shape or up.dtype != gate.dtype):
        raise ValueError(f"up must be as gate is, {list(shape)} in {gate.dtype}, got {list(up.shape)} in {up.dtype}")
    if down is not None:
        width = shape[-1] // 2 if is_joined else shape[-1]
        if down.ndim != 2 or down.shape[1] != width or down.dtype != gate.dtype:
            raise ValueError(f"down must be [N, {width}] in {gate.dtype}, got {list(down.shape)} in {down.dtype}")
    return backend_for("glu", gate, dtype, backend).glu(gate, up, down, activation=activation, gated=gated)


def _reference(gate: Tensor, up: Tensor | None, down: Tensor | None, *, activation: str, gated: bool) -> Tensor:
    if gated and up is None:
        gate, up = gate.tensor_split(2, dim=-1)
    hidden = (ACTIVATIONS[activation](widened(gate)) * (1 if up is None else up)).to(gate.dtype)
    return hidden if down is None else functional.linear(hidden, down)


registry.declare(Operation("glu", _reference))
