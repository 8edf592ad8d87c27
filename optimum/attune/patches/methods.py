"""The one way in which a method is replaced on a single module. The module stays an ordinary Python object."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from .._compat import DATA_PARALLEL_COPY, HOOKED_FORWARD
from .._pickles import reduced, stored_as
from .state import STATE, Wrapper

_FUNCTION_FIELDS = frozenset({"__code__", "__name__", "__qualname__", "__defaults__", "__annotations__"})


@stored_as("method")
class Method:
    """Runs the class's method, as it is at that moment, inside the wrappers that the module's state lists.

    A real bound method would be a reference cycle, and `del model` would free nothing. This one holds the module's
    attributes instead of the module, and leaves them when the module goes. A caller who kept it can go on calling it.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name = name
        self.kind = type(module)
        self.fields = vars(module)
        self.module: Callable[[], Any] = weakref.ref(module, functools.partial(self.fields.pop, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            module = self.__self__
        return _wrapped(module, self.name)(module, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        module = self.module()
        if module is None:
            module = object.__new__(self.kind)
            vars(module).update(self.fields)
            state = self.fields.get(STATE)
            _bind(module, {slot_of(module, name): name for name in (state.wrappers if state else ())})
            self.module = lambda: module
        return module

    @property
    def __func__(self) -> "Function":
        return Function(type(self.__self__), self.name)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and `generate` pass only the arguments that they find here."""
        return bound_signature(getattr(type(self.__self__), self.name))

    def __getattr__(self, field: str) -> Any:
        if field not in _FUNCTION_FIELDS:
            raise AttributeError(field)
        return getattr(getattr(type(self.__self__), self.name), field)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(Method, self.__self__, self.name)


@stored_as("function")
class Function:
    """A `Method` without its module, for code that wraps one and binds it again, as accelerate's autocast does."""

    def __init__(self, kind: type, name: str) -> None:
        self.kind, self.name = kind, name

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _wrapped(module, self.name)(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(self.kind, self.name))

    def __getattr__(self, field: str) -> Any:
        if field not in _FUNCTION_FIELDS:
            raise AttributeError(field)
        return getattr(getattr(self.kind, self.name), field)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(Function, self.kind, self.name)


def _wrapped(module: nn.Module, name: str) -> Any:
    function = getattr(type(module), name, None)
    if name != "forward" and isinstance(inspect.getattr_static(type(module), name, None), (staticmethod, classmethod)):
        function = functools.partial(_without_module, function)
    state = getattr(module, STATE, None)
    if state is not None:
        if name == "forward":
            for prepare in state.preparations:
                prepare(module)
        for wrapper in state.wrappers.get(name, ()):
            function = functools.partial(wrapper, function)
    return function


def _without_module(function: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def bound_signature(function: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(function)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def slot_of(module: nn.Module, name: str) -> str:
    """accelerate's device hooks take the place of `forward`, and call what they found there."""
    return HOOKED_FORWARD if name == "forward" and HOOKED_FORWARD in vars(module) else name


def is_ours(held: object) -> bool:
    return type(held) is Method or (type(held) is MethodType and type(held.__func__) is Function)


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether other code stands in for the class's method on this instance."""
    held = vars(module).get(slot_of(module, name))
    return not (held is None or is_ours(held) or getattr(held, "__func__", None) is getattr(type(module), name, held))


def install(module: nn.Module, name: str) -> None:
    """Other code that has taken the method's place stays there, and may still call an earlier one of ours."""
    slot = slot_of(module, name)
    if not is_replaced(module, name) and not is_ours(vars(module).get(slot)):
        _bind(module, {slot: name})


def uninstall(module: nn.Module, name: str) -> None:
    slot = slot_of(module, name)
    if is_ours(vars(module).get(slot)):
        del vars(module)[slot]
        if slot != name:
            vars(module)[slot] = MethodType(getattr(type(module), name), module)


def _bind(module: nn.Module, slots: dict[str, str]) -> None:
    vars(module).update({slot: Method(module, name) for slot, name in slots.items()})


def _slots(fields: dict[str, Any]) -> dict[str, str]:
    return {slot: held.name for slot, held in list(fields.items()) if type(held) is Method and held.fields is fields}


@stored_as("reduce")
def _reduce(inner: Wrapper, module: nn.Module, protocol: int) -> Any:
    """Even a shallow copy must get methods of its own, or they would run on the original."""
    make, arguments, *rest = inner(module, protocol)
    if not rest or not isinstance(rest[0], dict):
        return make, arguments, *rest
    slots = _slots(vars(module))
    fields = {name: value for name, value in rest[0].items() if name not in slots}
    if STATE in fields:
        fields[STATE] = copy.copy(fields[STATE])
    return *reduced(_module, make, arguments, slots), fields, *rest[1:]


@stored_as("module")
def _module(make: Callable[..., nn.Module], arguments: tuple[Any, ...], slots: dict[str, str]) -> nn.Module:
    module = make(*arguments)
    _bind(module, slots)
    return module


@stored_as("replicate")
def _replicate(inner: Wrapper, module: nn.Module) -> nn.Module:
    replica: Any = inner(module)
    vars(replica)[STATE] = copy.copy(vars(module)[STATE])
    _bind(replica, _slots(vars(module)))
    return replica


@stored_as("scriptable")
def _scriptable(inner: Wrapper | None, module: nn.Module) -> nn.Module:
    """TorchScript compiles source, so it gets the stock modules, on the same tensors."""
    twin: Any = copy.copy(module)
    twin._modules = {
        name: None if child is None else _scriptable(None, child) for name, child in module._modules.items()
    }
    remove_patches(twin)
    return twin if inner is None else inner(twin)


def remove_patches(module: nn.Module) -> None:
    if (state := vars(module).pop(STATE, None)) is not None:
        for name in state.wrappers:
            uninstall(module, name)


# For every module that has a `Method`.
COPYING: dict[str, Wrapper] = {
    "__reduce_ex__": _reduce,
    DATA_PARALLEL_COPY: _replicate,
    "__prepare_scriptable__": _scriptable,
}
