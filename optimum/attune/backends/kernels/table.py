"""Each backend's kernels by name, which is all that a `torch.library` operation can be told about them."""

import functools
import importlib
from typing import Any

_sources: dict[tuple[str, str], Any] = {}


def add_kernels(backend: str, operation: str, kernels: Any) -> None:
    """`kernels` has a `forward` and a `backward`, or is the name of such a module, to be imported on first use."""
    _sources[backend, operation] = kernels
    kernels_of.cache_clear()


@functools.cache
def kernels_of(backend: str, operation: str) -> Any:
    source = _sources[backend, operation]
    return importlib.import_module(source) if isinstance(source, str) else source
