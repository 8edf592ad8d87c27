"""Wraps one module's `forward`, for as many patches as need to, and keeps the signature that callers inspect."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

from torch import nn

from .binding import Bound, assign, bind, function_of, is_stock, slot_of, unbind

# Called as wrapper(module, forward, *args, **kwargs), and goes on with forward(module, *args, **kwargs).
Wrapper = Callable[..., Any]


class _Wrapped:
    """A class's `forward` inside wrappers. The first is the outermost."""

    __name__ = "forward"

    def __init__(self, owner: type[nn.Module], wrappers: tuple[Wrapper, ...]) -> None:
        self.owner = owner
        self.wrappers = wrappers
        self.inner = _Wrapped(owner, wrappers[1:]) if len(wrappers) > 1 else None

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrappers[0](module, self.owner.forward if self.inner is None else self.inner, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and `generate` pass only the arguments that they find here."""
        return inspect.signature(self.owner.forward)

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        return self.owner.forward.__code__


class _BoundWrapped(Bound):
    def __getattr__(self, name: str) -> Any:
        """As a bound method does."""
        if name in ("__code__", "__name__", "__qualname__", "__defaults__", "__annotations__"):
            return getattr(self.func.owner.forward, name)  # type: ignore[attr-defined]
        raise AttributeError(name)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` asks for every token, and working it out from a partial function is slow."""
        return _bound_signature(self.func.owner.forward)  # type: ignore[attr-defined]


@functools.cache
def _bound_signature(forward: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(forward)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def can_wrap(module: nn.Module) -> bool:
    """Whether no other code has replaced this module's `forward`."""
    return is_stock(module, "forward") or _held(module) is not None


def forward_in_place(module: nn.Module) -> object:
    """The function that stands in for the class's `forward` on this module, if one does."""
    if is_stock(module, "forward"):
        return None
    held = vars(module)[slot_of(module, "forward")]
    return function_of(held) or held


def is_wrapped(module: nn.Module, wrapper: Wrapper) -> bool:
    return (held := _held(module)) is not None and wrapper in held.wrappers


def wrap(module: nn.Module, wrapper: Wrapper, rollback: ExitStack) -> None:
    """Add a module-level function inside the wrappers that are there. It needs `can_wrap`."""
    held = _held(module)
    owner, wrappers = (type(module), ()) if held is None else (held.owner, held.wrappers)
    if wrapper not in wrappers:
        bind(module, {}, rollback)  # for DataParallel
        assign(
            module, slot_of(module, "forward"), _BoundWrapped(_Wrapped(owner, (*wrappers, wrapper)), module), rollback
        )


def unwrap(module: nn.Module, wrapper: Wrapper) -> None:
    held = _held(module)
    if held is None or wrapper not in held.wrappers:
        return
    if others := tuple(other for other in held.wrappers if other is not wrapper):
        vars(module)[slot_of(module, "forward")] = _BoundWrapped(_Wrapped(held.owner, others), module)
    else:
        unbind(module, {"forward": held})


def _held(module: nn.Module) -> _Wrapped | None:
    function = function_of(vars(module).get(slot_of(module, "forward")))
    return function if isinstance(function, _Wrapped) else None
