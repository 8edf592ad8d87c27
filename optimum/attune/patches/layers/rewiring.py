"""Runs transformers' own code with one piece exchanged, and changes nothing that other models share."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ...ops._checks import is_transformed
from ...ops._fusing import fusing_backend
from ...ops._rotary import rotary, rotary_problem
from .known import ROTARY, Kind, is_half_rotation, kind_of


class _Overlay(dict[str, Any]):
    """Globals that hold a few names of their own, and look the others up in a module as it is now."""

    def __init__(self, behind: dict[str, Any], **own: Any) -> None:
        super().__init__(own, __name__=behind["__name__"])
        self._behind = behind

    def __missing__(self, name: str) -> Any:
        return self._behind[name]


def redecorated(forward: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """`replacement` under copies of the decorators of `forward`. Gradient checkpointing may be one of them."""
    if (inner := getattr(forward, "__wrapped__", None)) is None:
        return replacement
    replaced = CellType(redecorated(inner, replacement))
    closure = tuple(replaced if cell.cell_contents is inner else cell for cell in forward.__closure__)
    return FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, closure)


@functools.cache
def with_fused_rotary(forward: Any, request: str | None) -> Callable[..., Any]:
    return _with_rotary(forward, functools.partial(_rotary, _namespace_of(forward), request))


@functools.cache
def with_rolled_rotary(forward: Any) -> Callable[..., Any]:
    if kind_of(forward) is not Kind.ATTENTION:
        return forward
    return _with_rotary(forward, functools.partial(_rolled_rotary, _namespace_of(forward)))


def _with_rotary(forward: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A second function on `forward`'s code, in which the name of the rotary embedding means `ours`."""
    body = inspect.unwrap(forward)
    namespace = _Overlay(body.__globals__, **{ROTARY: ours})
    return redecorated(forward, FunctionType(body.__code__, namespace, None, body.__defaults__, body.__closure__))


def has_known_rotary(forward: Any) -> bool:
    return _is_known(_namespace_of(forward))


@functools.cache
def _namespace_of(forward: Any) -> dict[str, Any]:
    return inspect.unwrap(forward).__globals__


def _is_known(namespace: dict[str, Any]) -> bool:
    return is_half_rotation(namespace[ROTARY], namespace.get("rotate_half"))


def _rotary(namespace: dict[str, Any], request: str | None, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and _is_known(namespace) and rotary_problem(*args) is None:
        q, k, cos, sin = args
        if backend := fusing_backend("rotary", request, q, cos):
            return rotary(q, k, cos, sin, backend=backend)
    return namespace[ROTARY](*args, **kwargs)


def _rolled_rotary(namespace: dict[str, Any], *args: Tensor, **kwargs: Any) -> Any:
    """Stock's bits in fewer operations: the halves trade places in one roll, and the table takes the sign."""
    if len(args) == 4 and not kwargs and _is_known(namespace) and not is_transformed():
        q, k, cos, sin = args
        dim = k.shape[-1]
        if type(q) is type(sin) is Tensor and q.is_cpu and sin.shape == cos.shape and sin.shape[2:] == (dim,):
            sin = sin * _signs(dim, sin.dtype)
            if sin.shape[0] != 1:  # One row's tables broadcast over the heads as they are.
                cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
            return q * cos + q.roll(dim // 2, -1) * sin, k * cos + k.roll(dim // 2, -1) * sin
    return namespace[ROTARY](*args, **kwargs)


@functools.cache
def _signs(dim: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():  # It outlives whatever mode is open now.
        return torch.tensor([-1] * (dim // 2) + [1] * (dim // 2), dtype=dtype, device="cpu")
