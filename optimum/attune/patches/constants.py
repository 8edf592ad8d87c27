"""A scalar buffer is a Python float while its module's `forward` runs, so autograd never saves it.

At any other time it is the buffer that it always was.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import _compat
from .._pickles import stored_as
from ..backends import devices
from ..ops._checks import is_transformed
from .patcher import Patcher
from .state import STATE, Wrapper

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ARITHMETIC = {
    getattr(owner, name, None)
    for owner in (torch, Tensor)
    for stem in ("add", "sub", "mul", "div", "truediv")
    for name in (stem, f"{stem}_", f"__{stem}__", f"__i{stem}__")
}
_MOST_CHANGES = 2  # in calls that follow one another; after that the buffer is state, and no longer read on the host
_SCALARS = "scalars"


class Scalar(float):
    """Scales or shifts an activation as a float, where that gives the same bits. For any other use it is its tensor."""

    tensor: Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, value: float, dtype: torch.dtype, tensor: Tensor) -> "Scalar":
        scalar = cls(value)
        scalar.dtype, scalar.tensor = dtype, tensor
        return scalar

    def as_tensor(self) -> Tensor:
        return self.tensor.to(self.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_first_cast = len(args) == 1 and not kwargs and self.dtype == self.tensor.dtype
        if is_first_cast and isinstance(args[0], torch.dtype) and args[0] in _FLOATS:
            return Scalar.of(_rounded(float.__float__(self), args[0]), args[0], self.tensor)
        return self.as_tensor().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ARITHMETIC and len(args) == 2 and not kwargs and type(args[1]) is cls:
            x, scalar, value = *args, float.__float__(args[1])
            is_activation = type(x) is Tensor and x.ndim > 0 and x.dtype in _FLOATS and x.device == scalar.tensor.device
            if is_activation and _same_bits(function, value, scalar.dtype, x.dtype, x.device):
                return function(x, value)
        args, kwargs = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _as_its_tensor(name: str) -> Callable[..., Any]:
    return lambda scalar, *others: getattr(scalar.as_tensor(), name)(*others)


def _commuted(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda scalar, other: operation(other, scalar if type(other) is Tensor else scalar.as_tensor())


for _stem in "add sub mul truediv floordiv mod pow".split():  # noqa: SIM905
    for _name in (f"__{_stem}__", f"__r{_stem}__", f"__i{_stem}__"):
        setattr(Scalar, _name, _as_its_tensor(_name))
for _name in "neg pos abs lt le gt ge eq ne getitem setitem".split():  # noqa: SIM905
    setattr(Scalar, f"__{_name}__", _as_its_tensor(f"__{_name}__"))
Scalar.__mul__, Scalar.__add__ = _commuted(operator.mul), _commuted(operator.add)  # type: ignore[method-assign]


@functools.lru_cache(maxsize=1024)
def _rounded(value: float, dtype: torch.dtype) -> float:
    with _compat.no_dispatch_modes():
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


@functools.lru_cache(maxsize=1024)
def _same_bits(function: Any, value: float, dtype: torch.dtype, other: torch.dtype, device: torch.device) -> bool:
    """Try it. Devices differ: some divide by a float through its reciprocal, or round a tensor operand first."""
    with _compat.no_dispatch_modes():
        samples = torch.randn(4096, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
        operands = torch.tensor(value, dtype=dtype, device=device), value
        return torch.equal(*(function(samples.to(device, other, copy=True), it) for it in operands))


class _Reading(NamedTuple):
    stamp: tuple[object, ...]
    scalar: Scalar | None
    changes: int


def use_floats(patcher: Patcher) -> None:
    for module in patcher.modules.values():
        if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
            continue
        if any(map(_is_scalar, module._buffers.values())) and patcher.can_wrap(module):
            patcher.wrap(module, _with_floats)
            _floats_of(module)


def _is_scalar(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.ndim == 0 and tensor.dtype in _FLOATS and not tensor.requires_grad


@stored_as("floats")
def _with_floats(forward: Wrapper, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _compat.tracing_state() or is_transformed():
        return forward(module, *args, **kwargs)
    fields, floats = vars(module), _floats_of(module)
    fields.update(floats)
    try:
        return forward(module, *args, **kwargs)
    finally:
        for name in floats:
            fields.pop(name, None)


def _floats_of(module: nn.Module) -> dict[str, Scalar]:
    caches = vars(module)[STATE].caches
    earlier = caches.get(_SCALARS, {})
    readings = caches[_SCALARS] = {name: _read(it, earlier.get(name)) for name, it in module._buffers.items()}
    return {name: it.scalar for name, it in readings.items() if it and it.scalar is not None}


def _read(tensor: Any, earlier: _Reading | None) -> _Reading | None:
    """The float is made again when the buffer's identity, storage or version changes."""
    if not _is_scalar(tensor) or tensor.is_meta or tensor.is_inference():
        return None
    stamp: tuple[object, ...] = id(tensor), tensor.data_ptr(), _compat.version_of(tensor)
    if devices.reads_are_free(tensor):  # Then even a write through `.data` shows.
        stamp += (ctypes.string_at(tensor.data_ptr(), tensor.element_size()),)
    if earlier is not None and earlier.stamp == stamp and earlier.scalar is not None:
        return earlier._replace(changes=0) if earlier.changes else earlier
    changes = 0 if earlier is None else earlier.changes + 1
    if changes > _MOST_CHANGES or not devices.can_read(tensor):
        return _Reading(stamp, None, changes)
    return _Reading(stamp, Scalar.of(tensor.item(), tensor.dtype, tensor), changes)
