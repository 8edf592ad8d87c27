"""Argument checks that operations share. Each error names the argument."""

import contextlib
import numbers
from typing import Any

import torch
from torch import Tensor

from .._compat import get_tracing_state, is_any_autocast_enabled, len_torch_dispatch_stack
from .._compat import is_transformed as is_transformed

MAX_LENGTH = 2**30
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NUMBERS: Any = (float, int, numbers.Real, torch.SymFloat)
_LARGEST = torch.finfo(torch.float32).max  # Kernels take scalars as float32.


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on device {value.device}, but the first argument is on {device}")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be an ordinary dense tensor, not a nested or sparse one")


def finite_float(name: str, value: Any) -> float:
    if type(value) is float and -_LARGEST <= value <= _LARGEST:
        return value
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Python float, not a tensor: convert it once, outside the forward pass")
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a Python float, got {type(value).__name__}")
    if not -_LARGEST <= value <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return torch.sym_float(value)


def is_unobserved() -> bool:
    """Whether no autocast, mode, tracer or transform has a say in the call."""
    return not (is_any_autocast_enabled() or len_torch_dispatch_stack() or get_tracing_state() or is_transformed())


def autocast_is_on(device_type: str) -> bool:
    if not is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For arithmetic that must keep its dtype. Gaudi's autocast lowers even an elementwise product."""
    return torch.autocast(x.device.type, enabled=False) if autocast_is_on(x.device.type) else contextlib.nullcontext()
