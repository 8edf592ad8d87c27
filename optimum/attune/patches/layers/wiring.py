"""Finds out how a module joins its children, by calling it on symbols. Any other use of a tensor ends the attempt."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from ..foreign import is_library_code
from ..probe import fields_of, is_unchanged, probe, stand_in
from .parts import is_library_module

_CONSTANTS = (type(None), bool, int, float, str)


class Value(NamedTuple):
    """The call's arguments are numbered first, and then the result of each link."""

    number: int


class Link(NamedTuple):
    kind: str  # call, item, add, mul, scale, half or dropout
    operands: tuple[Any, ...]  # each a `Value` or a constant
    detail: Any = None  # for a call, the child's name and the keywords of the last operands


class Wiring(NamedTuple):
    links: tuple[Link, ...]
    result: Any  # an operand, or a tuple of them


def _refuse(*arguments: object) -> Any:
    raise TypeError("no wiring does this")


class _Opaque:
    """Nothing can be learnt from it, not even by `isinstance` or `hasattr`."""

    tape: "_Tape"
    label: Any

    __class__ = property(_refuse)  # type: ignore[assignment]
    __getattr__ = __setattr__ = __bool__ = __eq__ = __iadd__ = __imul__ = _refuse  # type: ignore[assignment]

    def __init__(self, tape: "_Tape", label: Any) -> None:
        vars(self).update(tape=tape, label=label)


class _Child(_Opaque):
    def __call__(self, *args: Any, **kwargs: Any) -> "_Symbol":
        return self.tape.add("call", (*args, *kwargs.values()), (self.label, tuple(kwargs)))


class _Symbol(_Opaque):
    def __add__(self, other: object) -> "_Symbol":
        return self.tape.add("add", (self, other)) if type(other) is _Symbol else _refuse()

    def __mul__(self, other: object) -> "_Symbol":
        if type(other) is _Symbol:
            return self.tape.add("mul", (self, other))
        return self.tape.add("scale", (self,), other) if type(other) in (int, float) else _refuse()

    __rmul__ = __mul__

    def __getitem__(self, index: object) -> "_Symbol":
        return self.tape.add("item", (self,), index) if type(index) is int else _refuse()

    def __iter__(self) -> Any:
        return iter((self[0], self[1]))

    def chunk(self, chunks: int, dim: int) -> tuple["_Symbol", ...]:
        return tuple(self.tape.add("half", (self,), it) for it in (0, 1)) if (chunks, dim) == (2, -1) else _refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.chunk:
            return cls.chunk(*args, **kwargs)
        if func is not nn.functional.dropout or kwargs["inplace"] or not is_library_code(func):
            _refuse()
        return args[0].tape.add("dropout", args, kwargs["p"]) if kwargs["training"] and kwargs["p"] else args[0]


class _Tape:
    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.links: list[Link] = []

    def add(self, kind: str, operands: tuple[Any, ...], detail: Any = None) -> _Symbol:
        self.links.append(Link(kind, tuple(map(_operand, operands)), detail))
        return _Symbol(self, self.arguments + len(self.links) - 1)


def _operand(x: Any) -> Any:
    return Value(x.label) if type(x) is _Symbol else x if type(x) in _CONSTANTS else _refuse()


def wiring_of(module: nn.Module, present: tuple[bool, ...], keywords: tuple[str, ...]) -> Wiring | None:
    """For a call with arguments that are `present` or None, the last of them under `keywords`."""
    if not module._modules or module._parameters or module._buffers or isinstance(module, PreTrainedModel):
        return None
    return _recorded(module, module.training, present, keywords) if is_library_module(module) else None


@probe
def _recorded(module: Any, training: bool, present: tuple[bool, ...], keywords: tuple[str, ...]) -> Wiring | None:
    tape = _Tape(len(present))
    twin = stand_in(module, {name: _Child(tape, name) for name, it in module._modules.items() if it is not None})  # type: ignore[misc]
    before = fields_of(twin)
    arguments = [_Symbol(tape, number) if is_given else None for number, is_given in enumerate(present)]
    split = len(present) - len(keywords)
    result = twin.forward(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))
    if not is_unchanged(twin, before) or twin.training != training:
        return None
    return Wiring(tuple(tape.links), tuple(map(_operand, result)) if type(result) is tuple else _operand(result))
