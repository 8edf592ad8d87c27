"""A scalar buffer is a Python float while its module's `forward` runs, so autograd never saves it.

At any other time it is the buffer that it always was.
"""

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
    for owner in (torch, Tensor, operator)
    for stem in ("add", "sub", "mul", "div", "truediv")
    for name in (stem, f"{stem}_", f"__{stem}__", f"__i{stem}__")
}
_MOST_CHANGES = 2  # in calls that follow one another; after that the buffer is state, and no longer read on the host
_SCALARS, _SYNCED = "scalars", "synced scalars"


class Scalar(float):
    """Scales or shifts an activation as a float, where that gives the same bits. For any other use it is its tensor."""

    buffers: dict[str, Any]
    name: str
    tensor: Tensor
    cast: torch.dtype | None = None
    is_spent = False  # Something has had the tensor, and may have written to it.

    @classmethod
    def of(cls, value: float, buffers: dict[str, Any], name: str) -> "Scalar":
        scalar = cls(value)
        scalar.buffers, scalar.name, scalar.tensor = buffers, name, buffers[name]
        return scalar

    def is_current(self) -> bool:
        return not self.is_spent and self.buffers.get(self.name) is self.tensor

    def as_tensor(self) -> Tensor:
        self.is_spent = True
        return self.buffers[self.name] if self.cast is None else self.tensor.to(self.cast)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        is_cast = len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype) and args[0] in _FLOATS
        if not is_cast or self.cast is not None or not self.is_current():
            return self.as_tensor().to(*args, **kwargs)
        rounded = Scalar.of(_rounded(float.__float__(self), args[0]), self.buffers, self.name)
        rounded.cast = args[0]
        return rounded

    def __getattr__(self, name: str) -> Any:
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ARITHMETIC and len(args) == 2 and not kwargs and {*map(type, args)} == {Tensor, cls}:
            is_first = type(args[0]) is cls
            x, scalar = args[::-1] if is_first else args
            value, dtype = float.__float__(scalar), scalar.cast or scalar.tensor.dtype
            fits = scalar.is_current() and x.ndim > 0 and x.dtype in _FLOATS and x.device == scalar.tensor.device
            if fits and _same_bits(function, is_first, value, dtype, x.dtype, x.device):
                return function(value, x) if is_first else function(x, value)
        args, kwargs = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    if name in ("__add__", "__mul__"):
        return lambda *operands: Scalar.__torch_function__(getattr(operator, name), (), operands)
    return lambda scalar, *others: getattr(scalar.as_tensor(), name)(*others)


for _stem in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _name in (f"__{_stem}__", f"__r{_stem}__", f"__i{_stem}__"):
        setattr(Scalar, _name, _operator(_name))
for _stem in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "bool", "getitem", "setitem"):
    setattr(Scalar, f"__{_stem}__", _operator(f"__{_stem}__"))


@functools.lru_cache(maxsize=1024)
def _rounded(value: float, dtype: torch.dtype) -> float:
    with _compat.DisableTorchDispatch():
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


@functools.lru_cache(maxsize=1024)
def _same_bits(
    function: Any, is_first: bool, value: float, dtype: torch.dtype, other: torch.dtype, device: torch.device
) -> bool:
    """Try it. Devices differ: some divide by a float through its reciprocal, or round a tensor operand first."""
    with _compat.DisableTorchDispatch():
        samples = torch.randn(4096, dtype=torch.float32, device="cpu", generator=torch.Generator().manual_seed(0))
        operands = torch.tensor(value, dtype=dtype, device=device), value
        pairs = ((samples.to(device, other, copy=True), it) for it in operands)
        return torch.equal(*(function(*(pair[::-1] if is_first else pair)) for pair in pairs))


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


def keep_as_tensor(module: nn.Module, name: str) -> None:
    """For a buffer that is written in a way that leaves no trace, as torch 2.13's DDP broadcasts it."""
    if (state := vars(module).get(STATE)) is not None:
        state.caches[_SYNCED] = {*state.caches.get(_SYNCED, ()), name}


def _is_scalar(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.ndim == 0 and tensor.dtype in _FLOATS and not tensor.requires_grad


@stored_as("floats")
def _with_floats(forward: Wrapper, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _compat.get_tracing_state() or is_transformed():
        return forward(module, *args, **kwargs)
    fields, floats = vars(module), _floats_of(module)
    fields.update(floats)
    try:
        return tree_map_only(Scalar, Scalar.as_tensor, forward(module, *args, **kwargs), is_leaf=_is_leaf)
    finally:
        for name in floats:
            fields.pop(name, None)


def _is_leaf(value: object) -> bool:
    return type(value) not in (tuple, list, dict)


def _floats_of(module: nn.Module) -> dict[str, Scalar]:
    caches = vars(module)[STATE].caches
    earlier, synced = caches.get(_SCALARS, {}), caches.get(_SYNCED, ())
    readings = caches[_SCALARS] = {name: _read(module._buffers, name, earlier.get(name)) for name in module._buffers}
    return {name: it.scalar for name, it in readings.items() if it and it.scalar is not None and name not in synced}


def _read(buffers: dict[str, Any], name: str, earlier: _Reading | None) -> _Reading | None:
    """The float is made again when the buffer's identity, storage or version changes."""
    tensor = buffers[name]
    if not _is_scalar(tensor) or tensor.is_meta or tensor.is_inference():
        return None
    # In the host's memory even a write through `.data` shows.
    stamp = id(tensor), tensor.data_ptr(), _compat.version_of(tensor), devices.host_bytes(tensor)
    if earlier is not None and earlier.stamp == stamp and earlier.scalar is not None:
        return earlier._replace(changes=0) if earlier.changes else earlier
    changes = 0 if earlier is None else earlier.changes + 1
    if changes > _MOST_CHANGES or not devices.can_read(tensor):
        return _Reading(stamp, None, changes)
    return _Reading(stamp, Scalar.of(tensor.item(), buffers, name), changes)
