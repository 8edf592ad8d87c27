"""The definitions of a transformer layer's small parts."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
}


class ReferenceLayers:
    def rms_norm(
        self, x: Tensor, weight: Tensor, residual: Tensor | None, *, eps: float, unit_offset: bool
    ) -> tuple[Tensor, Tensor]:
        stream = x if residual is None else x + residual
        wide = _widened(stream)
        unit = wide / (wide.square().mean(dim=-1, keepdim=True) + eps).sqrt()
        if unit_offset:
            return (unit * (_widened(weight) + 1)).to(stream.dtype), stream
        return unit.to(stream.dtype) * weight, stream

    def rotary(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return _rotated(q, cos[:, None], sin[:, None]), _rotated(k, cos[:, None], sin[:, None])

    def glu(self, gate: Tensor, up: Tensor | None, down: Tensor | None, *, activation: str) -> Tensor:
        if up is None:
            gate, up = gate.tensor_split(2, dim=-1)
        hidden = (ACTIVATIONS[activation](_widened(gate)) * up).to(gate.dtype)
        return hidden if down is None else functional.linear(hidden, down)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = _widened(x).tensor_split([half, 2 * half], dim=-1)
    turned = low * cos[..., :half] - high * sin[..., :half], high * cos[..., half:] + low * sin[..., half:]
    return torch.cat([*turned, rest], dim=-1).to(torch.promote_types(x.dtype, cos.dtype))
