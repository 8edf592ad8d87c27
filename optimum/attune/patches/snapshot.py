"""Notices any edit of some modules since they were examined, in a few microseconds for each layer."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedConfig

from .. import _compat
from ..backends import devices
from .foreign import namespace_of
from .methods import Method
from .state import STATE, State

_Verdict = TypeVar("_Verdict")
_CONTAINERS = (dict, list, set)
# Tensors are fetched anew on each call, so they are no part of a verdict.
_UNWATCHED = devices.IDLE_ATTRIBUTES | vars(nn.Module()).keys() - {"_modules", *_compat.HOOKS}
_CHANGING = devices.IDLE_ATTRIBUTES | {_compat.CHECKPOINT}
_MOST_KEPT = 4  # Trainers go back and forth between modes and adapters.
_unedited: dict[int, dict[object, Any]] = {}  # by thread: the verdicts of an `unedited` block
_forward_of = operator.attrgetter("forward")


class _Any:
    """Stands for a value that must not be kept alive, or compared element by element."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, self.kind)


_STAND_INS = [_Any(kind) for kind in (Tensor, Method, State)]
_ANYTHING = _Any(object)


class Snapshot:
    """Of attributes, children, hooks, configs and classes, and the files that define them. It does not hold `root`."""

    def __init__(self, root: nn.Module, parts: Iterable[nn.Module], files: Iterable[dict[str, Any]] = ()) -> None:
        self.kind, self.fields = type(root), _copy(vars(root))
        self.parts = [part for part in parts if part is not root]
        self.part_kinds = list(map(type, self.parts))
        self.kinds = list({self.kind, *self.part_kinds})
        self.forwards = list(map(_forward_of, self.kinds))
        watched: list[Any] = [*map(vars, self.parts), *files, vars(nn.functional), *_compat.global_hooks()]
        watched += (vars(it) for kind in self.kinds for it in kind.__mro__ if _may_change(it))
        watched += (namespace_of(kind) for kind in self.kinds if _may_change(kind))
        for module in (root, *self.parts):
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig):
                    watched.append(vars(value))
                elif isinstance(value, _CONTAINERS) and name not in _UNWATCHED:
                    watched.append(value)
        watched = list({id(it): it for it in watched}.values())
        self.empty = [it for it in watched if not it]
        self.watched = [it for it in watched if it]
        self.copies = list(map(_copy, self.watched))

    def holds(self, root: nn.Module) -> bool:
        with contextlib.suppress(RuntimeError, ValueError):  # An array has taken another value's place.
            return (
                type(root) is self.kind
                and self.fields == vars(root)
                and not any(self.empty)
                and self.copies == self.watched
                and self.part_kinds == list(map(type, self.parts))
                and self.forwards == list(map(_forward_of, self.kinds))
            )
        return False


def remembered(
    module: nn.Module,
    examine: Callable[[Any], _Verdict],
    parts: Callable[[Any], Iterable[nn.Module]] = nn.Module.modules,
    files: Iterable[dict[str, Any]] = (),
) -> _Verdict:
    """`examine(module)`, which runs again only after an edit of the module, its `parts` or `files`.

    The module must be patched, and the verdict must not refer to it.
    """
    if not _unedited or (known := _unedited.get(threading.get_ident())) is None:
        return _checked(module, examine, parts, files)
    if (module, examine) not in known:
        known[module, examine] = _checked(module, examine, parts, files)
    return known[module, examine]


@contextlib.contextmanager
def unedited() -> Iterator[None]:
    """For a block in which none of the user's code runs. Each verdict is checked once."""
    _unedited[threading.get_ident()] = {}
    try:
        yield
    finally:
        _unedited.pop(threading.get_ident(), None)


def _checked(module: nn.Module, examine: Callable[[Any], _Verdict], parts: Any, files: Any) -> _Verdict:
    caches = vars(module)[STATE].caches
    kept = caches.get(examine, ())
    for index, (snapshot, verdict) in enumerate(kept):
        if snapshot.holds(module):
            if index:
                caches[examine] = (kept[index], *kept[:index], *kept[index + 1 :])
            return verdict
    verdict, snapshot = examine(module), Snapshot(module, parts(module), files)
    alike = [it for it in kept if it[0].parts == snapshot.parts]  # Any other would keep removed weights alive.
    caches[examine] = ((snapshot, verdict), *alike[: _MOST_KEPT - 1])
    return verdict


def _may_change(kind: type) -> bool:
    """torch's own classes are watched by their `forward`, and transformers' mixins are large and far from a layer."""
    file = kind.__module__
    return file.startswith(("transformers.models.", "transformers.activations")) or not file.startswith(
        ("torch.", "transformers.", "builtins", "abc", "typing")
    )


def _copy(container: Any) -> Any:
    if isinstance(container, set):
        return set(container)
    if isinstance(container, list):
        return list(map(_kept, container))
    # Trainers make a new checkpoint function around each pass of their reference model.
    return {key: _ANYTHING if key in _CHANGING else _kept(value) for key, value in container.items()}


def _kept(value: object) -> object:
    return (
        next((it for it in _STAND_INS if it == value), value) if isinstance(value, (Tensor, Method, State)) else value
    )
