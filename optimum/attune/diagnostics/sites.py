"""Which module and source line asked for an operation."""

import itertools
import linecache
import os
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from .finding import Finding

_PACKAGE = __name__.rsplit(".", 2)[0]
# Code that only carries out what a model asked for.
_MACHINERY = ("torch.", "contextlib.", *(f"{_PACKAGE}.{part}." for part in ("ops", "backends", "diagnostics")))
_MODULE_CALL = nn.Module._call_impl.__code__
_BACKWARD_ENTRY = "_engine_run_backward"


class Site(NamedTuple):
    module: nn.Module | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return "an unknown line" if self.file is None else f"{os.path.basename(self.file)}:{self.line}"


class Sites:
    """Reads the call stack. Hooks would do too, but a patched model takes other routes when it finds any."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.paths = {id(module): path for path, module in model.named_modules()}

    def here(self, frames: Iterable[tuple[FrameType, int]] | None = None) -> Site:
        """The innermost module of the model and the innermost line outside torch, in `frames` or on the stack."""
        file, line = None, None
        for frame, number in _stack() if frames is None else frames:
            if frame.f_code is _MODULE_CALL:
                module = frame.f_locals["self"]
                if id(module) in self.paths:
                    # A model made of torch's layers alone has no line of its own.
                    return Site(module, file, line) if file else self._inside(module, frame)
            elif file is None and not _is_machinery(frame):
                file, line = frame.f_code.co_filename, number
        return Site(None, file, line)

    @staticmethod
    def _inside(module: nn.Module, frame: FrameType | None) -> Site:
        while frame is not None and _is_machinery(frame):
            frame = frame.f_back
        return Site(module) if frame is None else Site(module, frame.f_code.co_filename, frame.f_lineno)

    def finding(self, site: Site, **fields: Any) -> Finding:
        module = self.model if site.module is None else site.module
        return Finding(
            path=self.paths[id(module)],
            module_class=type(module).__name__,
            file=site.file,
            line=site.line,
            code=linecache.getline(site.file, site.line).strip() if site.file and site.line else "",
            **fields,
        )


def frames_in_module() -> Iterable[FrameType]:
    """The stack, up to the innermost call of a module."""
    return itertools.takewhile(lambda frame: frame.f_code is not _MODULE_CALL, (frame for frame, _ in _stack()))


def _stack() -> Iterable[tuple[FrameType, int]]:
    """Innermost first. In a backward pass, the caller of `backward` is no part of it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != _BACKWARD_ENTRY:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _is_machinery(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(_MACHINERY)
