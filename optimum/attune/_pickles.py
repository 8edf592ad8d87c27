"""The one function of ours that a pickled model names. Its name and its first two arguments never change."""

from collections.abc import Callable
from typing import Any, TypeVar

FORMAT_VERSION = 2  # Version 1 named each class and function: see `patches/legacy.py`.

_Maker = TypeVar("_Maker", bound=Callable[..., Any])
_makers: dict[str, Callable[..., Any]] = {}
_kinds: dict[Callable[..., Any], str] = {}


def restore(version: int, kind: str, *arguments: Any) -> Any:
    if version != FORMAT_VERSION or kind not in _makers:
        raise ValueError(
            f"this model was pickled by a later optimum-attune (format {version}, {kind!r}); upgrade to load it"
        )
    return _makers[kind](*arguments)


def stored_as(kind: str) -> Callable[[_Maker], _Maker]:
    """Give a class or function the name that it has in pickles, wherever its code moves."""

    def register(maker: _Maker) -> _Maker:
        _makers[kind], _kinds[maker] = maker, kind
        return maker

    return register


def reduced(maker: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """A result for `__reduce__` that calls `maker(*arguments)`."""
    return restore, (FORMAT_VERSION, _kinds[maker], *arguments)


def name_of(function: Callable[..., Any]) -> str:
    return _kinds[function]


def named(kind: str) -> Callable[..., Any]:
    return _makers[kind]
