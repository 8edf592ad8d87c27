"""Which backend runs a call, and why the others do not."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any, NamedTuple, TypeVar

import torch

from .._compat import current_graph_task_id
from .base import OPERATIONS, Backend, BackendError, Call, Operation
from .cpu import CpuBackend
from .hpu.backend import HpuBackend
from .portable import PortableBackend
from .reference import ReferenceBackend, add_reference
from .sdpa import SdpaBackend
from .triton import TritonBackend

ENTRY_POINT_GROUP = "optimum.attune.backends"
ENVIRONMENT_VARIABLE = "ATTUNE_BACKEND"

REFERENCE = ReferenceBackend()
_BUILT_IN = (TritonBackend(), SdpaBackend(), CpuBackend(), HpuBackend(), PortableBackend(), REFERENCE)
_backends: dict[str, Backend] = {backend.name: backend for backend in _BUILT_IN}
_Fields = tuple[str, torch.device, torch.dtype, int, int]  # those of `Call` before its features
_choices: dict[tuple[_Fields, tuple[str, ...], str | None], str] = {}
repeats: dict[object, Any] = {}  # What a backend has prepared for a call that an operation expects again.
_entry_points_loaded = False
_loading = threading.RLock()

_override: ContextVar[str | None] = ContextVar("attune_backend", default=None)
# The open `use_backend` blocks of all threads, for the two readers that cannot see the context variable:
# torch.compile's guards, and autograd's device threads when they recompute a checkpointed layer.
_open_blocks: list[str | None] = []


_Declared = TypeVar("_Declared", bound=Operation)


class Verdict(NamedTuple):
    """One backend's answer to one call."""

    backend: str
    reasons: list[str]
    priority: int | None


class _BrokenBackend(Backend):
    """Stands for an entry point that failed to load, so that the failure is a reason like any other."""

    def __init__(self, name: str, failure: str) -> None:
        self.name = name
        self.failure = failure


def declare(operation: _Declared) -> _Declared:
    """Make an operation known to the backends. Its reference becomes the `reference` backend's method."""
    OPERATIONS[operation.name] = operation
    add_reference(operation)
    return operation


def register_backend(backend: Backend | type[Backend], *, replace: bool = False) -> None:
    """Add a backend, given as an instance or a subclass of `Backend`. A taken name needs `replace=True`."""
    if isinstance(backend, type) and issubclass(backend, Backend):
        backend = backend()
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an instance or a subclass of attune.Backend, got {backend!r}")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name:
        raise ValueError(f"backend.name must be a non-empty string, got {name!r}")
    if name in all_backends() and not replace:
        raise ValueError(f"a backend named {name!r} is already registered; pass replace=True to replace it")
    _backends[name] = backend
    _choices.clear()
    repeats.clear()


def all_backends() -> dict[str, Backend]:
    """Every backend by name. Entry points load on the first use, so that importing the package runs none."""
    global _entry_points_loaded
    with _loading:
        if not _entry_points_loaded:
            _entry_points_loaded = True
            for entry in entry_points(group=ENTRY_POINT_GROUP):
                try:
                    register_backend(entry.load())
                except Exception as error:
                    failure = f"the entry point {entry.value} failed to load: {type(error).__name__}: {error}"
                    warnings.warn(f"attune backend {entry.name!r}: {failure}", stacklevel=2)
                    _backends.setdefault(entry.name, _BrokenBackend(entry.name, failure))
    return _backends


def named(name: str) -> Backend:
    """The backend that an earlier choice named."""
    return _backends[name]


def require_known(name: object, source: str = "backend") -> None:
    """Refuse anything but None or a backend's name. `source` is where the user gave it."""
    if name is not None and (not isinstance(name, str) or name not in all_backends()):
        raise BackendError(f"{source}: unknown backend {name!r}; the backends are {', '.join(all_backends())}")


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run the enclosed calls on the named backend, unless they name their own. None lifts an outer block."""
    require_known(name, "use_backend")
    token = _override.set(name)
    _open_blocks.append(name)
    try:
        yield
    finally:
        _override.reset(token)
        del _open_blocks[-1 - _open_blocks[::-1].index(name)]


def requested_name(argument: str | None = None) -> str | None:
    """The backend asked for: by the argument, else `use_backend`, else the environment. None is automatic."""
    if argument is not None:
        if not isinstance(argument, str) or argument not in _backends:
            require_known(argument)
        return argument
    if _open_blocks:
        in_backward = current_graph_task_id() != -1
        if name := _override.get(_open_blocks[-1] if in_backward else None):
            return name
    if name := os.environ.get(ENVIRONMENT_VARIABLE):
        require_known(name, ENVIRONMENT_VARIABLE)
        return name
    return None


def verdict(name: str, call: Call) -> Verdict:
    backend = all_backends()[name]
    if isinstance(backend, _BrokenBackend):
        return Verdict(name, [backend.failure], None)
    if not hasattr(backend, call.operation):
        return Verdict(name, [f"does not implement {call.operation}"], None)
    try:
        reasons = list(backend.reasons(call))
        return Verdict(name, reasons, None if reasons else backend.priority(call))
    except Exception as error:  # One backend's failed probe must not take the others down.
        return Verdict(name, [f"its check raised {type(error).__name__}: {error}"], None)


def verdicts(call: Call) -> list[Verdict]:
    """Every backend's answer, best first: the automatic choice leads and those that cannot run come last."""
    answers = [verdict(name, call) for name in list(all_backends())]
    return sorted(answers, key=lambda answer: (bool(answer.reasons), answer.priority is None, -(answer.priority or 0)))


def _decide(call: Call, name: str | None) -> str:
    answers = verdicts(call) if name is None else [verdict(name, call)]
    best = answers[0]
    if not best.reasons and (name is not None or best.priority is not None):
        return best.backend
    if name is not None:
        raise BackendError(f"backend {name!r} cannot run this {call.operation} call: {'; '.join(best.reasons)}")
    lines = (f"\n  {answer.backend}: {'; '.join(answer.reasons) or 'runs only by name'}" for answer in answers)
    raise BackendError(f"no backend can run this {call.operation} call:{''.join(lines)}")


def chosen_name(call: Call, argument: str | None = None) -> str:
    """The name of the backend that runs `call`. One asked for by name runs or raises."""
    return _decide(call, requested_name(argument))


def _cached_name(fields: _Fields, features: tuple[str, ...], argument: str | None) -> str:
    key = (fields, features, requested_name(argument))
    name = _choices.get(key)
    if name is None:
        name = _choices[key] = _decide(Call(*fields, frozenset(features) - {""}), key[2])
    return name


@torch.compiler.assume_constant_result
def _name_while_compiling(
    fields: _Fields, features: tuple[str, ...], argument: str | None, guarded: tuple[str | None, ...]
) -> str:
    """`guarded` is unread: passing it makes torch.compile recompile when a `use_backend` block opens or closes."""
    return _cached_name(fields, features, argument)


def select(fields: _Fields, features: tuple[str, ...], argument: str | None) -> Backend:
    """The backend for a `Call`, given in parts that are quick to hash and that torch.compile can treat as constants.

    An empty string in `features` stands for one that is absent.
    """
    if torch.compiler.is_dynamo_compiling():
        return _backends[_name_while_compiling(fields, features, argument, tuple(_open_blocks))]
    return _backends[_cached_name(fields, features, argument)]


def name_if_any(fields: _Fields, features: tuple[str, ...], request: str | None) -> str | None:
    """For a call that need not run on any backend: None where `select` would raise. `request` is `requested_name`'s."""
    key = (fields, (*features, "optional"), request)
    name = _choices.get(key)
    if name is None:
        try:
            name = _decide(Call(*fields, frozenset(features)), request)
        except BackendError:
            name = ""
        _choices[key] = name
    return name or None
