"""The small parts of a transformer layer. Dtypes may differ, and are promoted as plain PyTorch would."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.observers import saving_is_hooked, unobserved
from ..backends.reference_layers import ACTIVATIONS
from ._checks import FLOAT_DTYPES, autocast_is_on, check_tensor, finite_float, is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)


def rms_norm(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, eps: float, unit_offset: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the norm of `x + residual` over the last axis, and that sum: `x` if there is no residual.

    As in Llama, the normalised value is rounded to the sum's dtype and then multiplied by `weight`. With `unit_offset`,
    as in Gemma, it is multiplied by `1 + weight` and then rounded.
    """
    dtype = _checked_dtype(x=x, weight=weight, residual=residual)
    shape = x.shape
    if not shape or weight.shape != shape[-1:]:
        raise ValueError(f"weight must have the shape of x's last axis: x is {list(shape)}, got {list(weight.shape)}")
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual must have the shape of x, {list(shape)}, got {list(residual.shape)}")
    chosen = _backend("rms_norm", x, dtype, backend)
    return chosen.rms_norm(x, weight, residual, eps=finite_float("eps", eps), unit_offset=unit_offset)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Turn the first R channels of `q` and `k`, pairing channel i with i + R/2.

    `q` and `k` are `[B, H, T, D]`, as a model holds them here: views of its projections' `[B, T, H, D]` memory.
    `cos` and `sin` are constants of shape `[B or 1, T, R]`.
    """
    dtype = _checked_dtype(q=q, k=k, cos=cos, sin=sin)
    if problem := rotary_problem(q, k, cos, sin):
        raise ValueError(problem)
    return _backend("rotary", q if k.numel() else k, dtype, backend).rotary(q, k, cos, sin)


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


def glu(
    gate: Tensor, up: Tensor | None = None, down: Tensor | None = None, *, activation: str, backend: str | None = None
) -> Tensor:
    """Return `activation(gate) * up`, times the transpose of `down` if it is given. All have one dtype.

    Without `up`, the last axis of `gate` holds the gate and then the up.
    """
    dtype = _checked_dtype(gate=gate, up=up, down=down)
    shape = gate.shape
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    if not shape or (up is None and shape[-1] % 2):
        raise ValueError(f"gate must have a last axis, of even size if it holds the up too, got {list(shape)}")
    if up is not None and (up.shape != shape or up.dtype != gate.dtype):
        raise ValueError(f"up must be as gate is, {list(shape)} in {gate.dtype}, got {list(up.shape)} in {up.dtype}")
    if down is not None:
        width = shape[-1] // 2 if up is None else shape[-1]
        if down.ndim != 2 or down.shape[1] != width or down.dtype != gate.dtype:
            raise ValueError(f"down must be [N, {width}] in {gate.dtype}, got {list(down.shape)} in {down.dtype}")
    return _backend("glu", gate, dtype, backend).glu(gate, up, down, activation=activation)


def fusing_backend(operation: str, request: str | None, x: Tensor, other: Tensor) -> str | None:
    """The backend for a caller that has plain code of its own, or None if that should run.

    `x` is the operation's first argument, `other` its weight or table, and `request` the backend asked for.
    """
    if is_transformed() or torch._C._get_tracing_state() or x.is_nested:
        return None
    width = x.shape[-1]
    dtype = x.dtype if other.dtype != torch.float64 else other.dtype
    features = () if type(x) in _PLAIN and type(other) in _PLAIN else ("tensor_subclass",)
    return registry.name_if_any((operation, x.device, dtype, width, width), features, request)


def halves_backend(request: str | None, x: Tensor, tables: Sequence[Tensor], parameters: Sequence[Any]) -> Any:
    """The backend that runs a training layer on `x` [B, T, C] by `open_layer` and `close_layer`, or None.

    `tables` are its rotary ones, and `parameters` all that it has. Each is None, or must train.
    """
    if not (torch.is_grad_enabled() and unobserved(x, *tables)) or saving_is_hooked():
        return None
    device, dtype = x.device, x.dtype
    if autocast_is_on(device.type) and torch.get_autocast_dtype(device.type) != dtype:
        return None
    for it in tables:
        if it.requires_grad or it.dtype is not dtype or it.device != device:
            return None
    for it in parameters:
        if it is not None and not (
            type(it) in _PLAIN and it.requires_grad and it.dtype is dtype and it.device == device
        ):
            return None
    width = max(x.shape[-1], tables[0].shape[-1])
    name = registry.name_if_any(("open_layer", device, dtype, width, width), (), request)
    return None if name is None else registry.named(name)


def can_fuse_on(device: torch.device, request: str | None) -> bool:
    """Whether the most ordinary norm has a backend there."""
    return registry.name_if_any(("rms_norm", device, torch.float32, 64, 64), (), request) is not None


def _checked_dtype(**tensors: Tensor | None) -> torch.dtype:
    """The first tensor's, unless another is float64."""
    device = dtype = None
    for name, x in tensors.items():
        if x is None and name in ("residual", "up", "down"):
            continue
        check_tensor(name, x, FLOAT_DTYPES, device)
        assert x is not None
        if dtype is None or x.dtype == torch.float64:
            device, dtype = x.device, x.dtype
    assert dtype is not None
    return dtype


def _backend(operation: str, x: Tensor, dtype: torch.dtype, name: str | None) -> Any:
    width = operator.index(x.shape[-1])  # It chooses the kernel, so torch.compile must not treat it as a symbol.
    chosen = registry.select((operation, x.device, dtype, width, width), ("transformed",) * is_transformed(), name)
    return chosen if x.numel() else registry.REFERENCE  # Empty results must stay in the autograd graph.
