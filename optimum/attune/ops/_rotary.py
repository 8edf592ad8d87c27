"""The rotary embedding. Dtypes may differ, and are promoted as plain PyTorch would."""

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation, RotaryStyle
from ._layer_call import backend_for, checked_dtype, widened

__all__ = ["RotaryStyle", "rotary"]
_USUAL = RotaryStyle()


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, style: RotaryStyle = _USUAL, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Turn the first R channels of `q` and `k`, by default pairing channel i with i + R/2.

    `q` and `k` are `[B, H, T, D]`, as a model holds them here: views of its projections' `[B, T, H, D]` memory.
    `cos` and `sin` are constants of shape `[B or 1, T, R]`, or half as wide if `style` says so.
    """
    dtype = checked_dtype(q=q, k=k, cos=cos, sin=sin)
    if problem := _problem(q, k, cos, sin, style):
        raise ValueError(problem)
    return backend_for("rotary", q if k.numel() else k, dtype, backend, style.features()).rotary(
        q, k, cos, sin, style=style
    )


def _problem(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, style: RotaryStyle) -> str | None:
    """Why `rotary` does not take these tensors."""
    shape, keys, table = q.shape, k.shape, cos.shape
    if len(shape) != 4 or len(keys) != 4 or (keys[0], keys[2], keys[3]) != (shape[0], shape[2], shape[3]):
        return f"q and k must be [B, H, T, D] and differ in H at most, got {list(shape)} and {list(keys)}"
    if len(table) != 3 or (table[0] != 1 and table[0] != shape[0]) or table[1] != shape[2]:
        return f"cos must have shape [B or 1, T, R] for q of {list(shape)}, got {list(table)}"
    if (turned := style.turned(table[2])) % 2 or not 0 < turned <= shape[3]:
        return f"cos must have an even number of channels, from 2 to {shape[3]}, got {turned}"
    if sin.shape != table or sin.dtype != cos.dtype:
        return "sin must have the shape and dtype of cos"
    return "cos and sin get no gradient, and must not require one" if cos.requires_grad or sin.requires_grad else None


def _reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, style: RotaryStyle) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos[:, None], sin[:, None], style), _rotated(k, cos[:, None], sin[:, None], style)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, style: RotaryStyle) -> Tensor:
    turned = style.turned(cos.shape[-1])
    halves = slice(turned // 2), slice(turned // 2, turned)
    first, second = (slice(0, turned, 2), slice(1, turned, 2)) if style.interleaved else halves
    left, right = (first, second) if style.tables == "channels" else (halves[0], halves[0])
    wide = widened(x)
    low, high = wide[..., first], wide[..., second]
    pairs = [low * cos[..., left] - high * sin[..., left], high * cos[..., right] + low * sin[..., right]]
    out = torch.cat([torch.stack(pairs, -1 if style.interleaved else -2).flatten(-2), wide[..., turned:]], dim=-1)
    return out.to(x.dtype if style.keeps_dtype else torch.promote_types(x.dtype, cos.dtype))


registry.declare(Operation("rotary", _reference))
