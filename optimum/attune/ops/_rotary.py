"""The rotary embedding. Dtypes may differ, and are promoted as plain PyTorch would."""

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation
from ._layer_call import backend_for, checked_dtype, widened


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Turn the first R channels of `q` and `k`, pairing channel i with i + R/2.

    `q` and `k` are `[B, H, T, D]`, as a model holds them here: views of its projections' `[B, T, H, D]` memory.
    `cos` and `sin` are constants of shape `[B or 1, T, R]`.
    """
    dtype = checked_dtype(q=q, k=k, cos=cos, sin=sin)
    if problem := rotary_problem(q, k, cos, sin):
        raise ValueError(problem)
    return backend_for("rotary", q if k.numel() else k, dtype, backend).rotary(q, k, cos, sin)


def rotary_problem(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """Why `rotary` does not take these tensors."""
    shape, keys, table = q.shape, k.shape, cos.shape
    if len(shape) != 4 or len(keys) != 4 or (keys[0], keys[2], keys[3]) != (shape[0], shape[2], shape[3]):
        return f"q and k must be [B, H, T, D] and differ in H at most, got {list(shape)} and {list(keys)}"
    if len(table) != 3 or (table[0] != 1 and table[0] != shape[0]) or table[1] != shape[2]:
        return f"cos must have shape [B or 1, T, R] for q of {list(shape)}, got {list(table)}"
    if table[2] % 2 or not 0 < table[2] <= shape[3]:
        return f"cos must have an even number of channels, from 2 to {shape[3]}, got {table[2]}"
    if sin.shape != table or sin.dtype != cos.dtype:
        return "sin must have the shape and dtype of cos"
    return "cos and sin get no gradient, and must not require one" if cos.requires_grad or sin.requires_grad else None


def _reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotated(q, cos[:, None], sin[:, None]), _rotated(k, cos[:, None], sin[:, None])


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    low, high, rest = widened(x).tensor_split([half, 2 * half], dim=-1)
    turned = low * cos[..., :half] - high * sin[..., :half], high * cos[..., half:] + low * sin[..., half:]
    return torch.cat([*turned, rest], dim=-1).to(torch.promote_types(x.dtype, cos.dtype))


registry.declare(Operation("rotary", _reference))
