"""Finds Intel's PyTorch bridge, `habana_frameworks`, and keeps its failures away from the other backends."""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

PACKAGE = "habana_frameworks"
TRIAL_SECONDS = 120
# Lazy mode hooks every submodule, on any device, to name it for the profiler, and keeps notes in these attributes.
NAMING_HOOKS = f"{PACKAGE}.torch.core.torch_overwrites"
MODULE_NOTES = frozenset({"custom_name", "names_hook", "checked_parameters"})


class Bridge(NamedTuple):
    """The parts of a working bridge that this package uses."""

    is_lazy: bool
    mark_step: Callable[[], None]


def is_installed() -> bool:
    """Whether there is a bridge to try. This does not import it."""
    return PACKAGE in sys.modules or importlib.util.find_spec(PACKAGE) is not None


@functools.cache
def find() -> Bridge | str:
    """The bridge, or why there is none, in its own words where it has any. This takes no card."""
    if not is_installed():
        return f"{PACKAGE} is not installed"
    if f"{PACKAGE}.torch" not in sys.modules and (failure := _trial_import()):
        return f"{PACKAGE} failed to load: {failure}"
    try:
        return _load()
    except (Exception, SystemExit) as error:
        return f"{PACKAGE} failed to load: {type(error).__name__}: {error}"


def known_failure() -> str | None:
    """Why there is no bridge, as far as that is known without importing it, which changes torch for the process."""
    found = find() if find.cache_info().currsize or not is_installed() else None
    return found if isinstance(found, str) else None


def is_parameter_class(kind: type) -> bool:
    """Lazy mode gives each parameter this class. It only keeps tied weights tied."""
    return kind.__name__ == "HabanaParameterWrapper" and kind.__module__.startswith(f"{PACKAGE}.")


def is_first_generation() -> bool:
    """This takes a card, so it is for a process that has tensors on one."""
    return torch.hpu.get_device_name() == "GAUDI"  # type: ignore[attr-defined]


@functools.cache
def fused_operation(module: str, name: str) -> Any:
    """A class from the `hpex` package of a bridge that `find` has found, or a string that says why there is none."""
    try:
        return getattr(importlib.import_module(f"{PACKAGE}.torch.hpex.{module}"), name)
    except Exception as error:
        return f"{name} failed to load: {type(error).__name__}: {error}"


def _trial_import() -> str | None:
    """Tried in another process: a bridge built for another torch can abort, or leave torch half patched."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-c", f"import {PACKAGE}.torch"]
    try:
        trial = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"importing it took more than {TRIAL_SECONDS} seconds"
    except OSError:  # An embedded interpreter has no executable to start.
        return None
    if trial.returncode == 0:
        return None
    # Without a traceback's indented frames, what is left is the message.
    lines = trial.stderr.decode(errors="replace").rpartition("Traceback (most recent call last):")[2].splitlines()
    message = " ".join([line for line in lines if line.strip() and not line.startswith("  ")][-5:])
    ending = f"killed by signal {-trial.returncode}" if trial.returncode < 0 else f"exit status {trial.returncode}"
    return f"{message} ({ending})".strip()


def _load() -> Bridge | str:
    importlib.import_module(f"{PACKAGE}.torch")  # This creates torch.hpu.
    hpu = torch.hpu  # type: ignore[attr-defined]
    if not hpu.is_available():
        return f"{PACKAGE} finds no Gaudi card"
    # PT_HPU_LAZY_MODE cannot tell: its default changed between releases.
    is_lazy = bool(importlib.import_module(f"{PACKAGE}.torch.utils.internal").is_lazy())
    return Bridge(is_lazy, importlib.import_module(f"{PACKAGE}.torch.core").mark_step)
