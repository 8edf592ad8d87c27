"""Replaces methods on one module, in a way that survives copies, pickles, DataParallel and accelerate's hooks."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import nn

Methods = dict[str, Callable[..., Any]]

_REPLICATE = "_replicate_for_data_parallel"


class Bound(functools.partial):
    """A bound method that pickles. A real one is stored by name, and would come back as the class's own."""

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    @property
    def __self__(self) -> nn.Module:
        return self.args[0]


def is_stock(module: nn.Module, name: str) -> bool:
    """Whether nothing on the instance stands in for the class's method."""
    held = vars(module).get(slot_of(module, name))
    return held is None or function_of(held) is getattr(type(module), name, held)


def is_bound(module: nn.Module, name: str, function: Callable[..., Any]) -> bool:
    return function_of(vars(module).get(slot_of(module, name))) is function


def bind(module: nn.Module, methods: Methods, rollback: ExitStack) -> None:
    """Replace those of `methods` that are still the class's."""
    for name, function in {**methods, _REPLICATE: _replicate}.items():
        if is_stock(module, name):
            assign(module, slot_of(module, name), Bound(function, module), rollback)


def unbind(module: nn.Module, methods: Methods) -> None:
    for name, function in {**methods, _REPLICATE: _replicate}.items():
        if is_bound(module, name, function):
            slot = slot_of(module, name)
            del vars(module)[slot]
            if slot != name:
                vars(module)[slot] = MethodType(getattr(type(module), name), module)


def assign(module: nn.Module, name: str, value: object, rollback: ExitStack) -> None:
    fields = vars(module)
    if name in fields:
        rollback.callback(fields.__setitem__, name, fields[name])
    else:
        rollback.callback(fields.pop, name, None)
    fields[name] = value


def slot_of(module: nn.Module, name: str) -> str:
    """accelerate's device hooks take the place of `forward`, and call what they found there."""
    return "_old_forward" if name == "forward" and "_old_forward" in vars(module) else name


def function_of(method: object) -> object:
    return getattr(method, "__func__", None)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's replicas are shallow copies, whose methods would otherwise run on the original's weights."""
    replica = getattr(type(module), _REPLICATE)(module)
    fields = vars(replica)
    fields.update({name: Bound(held.func, replica) for name, held in fields.items() if isinstance(held, Bound)})
    return replica
