"""Walks over what an object holds."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

_DEPTH = 6  # A model may hold its trainer, and through that a whole data set.
_ATOMS = (str, bytes, int, float, type, type(None))


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """Each container, object and tensor under the named roots, once, with the expression that leads to it."""
    queue = deque((name, value, 0) for name, value in roots)
    seen = set()
    while queue:
        name, value, depth = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
            if depth < _DEPTH:
                queue += [
                    (name + step, part, depth + 1) for step, part in _parts(value) if not isinstance(part, _ATOMS)
                ]


def has_attributes(value: object) -> bool:
    """Python's own objects (functions, loggers, queues) are shared with the rest of the program, and are left alone."""
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_plain = isinstance(value, SimpleNamespace) or not (is_pythons or isinstance(value, (Tensor, type)))
    return is_plain and isinstance(getattr(value, "__dict__", None), dict)


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]" if isinstance(key, _ATOMS) else "[...]", part) for key, part in dict.items(value))
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    if has_attributes(value):
        yield from ((f".{key}", part) for key, part in vars(value).items())
