"""What `pytest --device` picked. Nothing here imports the package until the device is set up."""

import os
from typing import NamedTuple

import pytest
import torch

INTERPRETER, HPU_SIM = "triton-interpreter", "hpu-sim"
_TYPES = {INTERPRETER: "cpu", HPU_SIM: "hpu"}
_OWN_BACKENDS = {"cpu": "cpu", "cuda": "triton", INTERPRETER: "triton", "hpu": "hpu", HPU_SIM: "hpu"}


class Choice:
    """Set once in each process, before tests are collected."""

    name = None  # As given to --device, if it was.
    backend = None  # As given to --backend.


class Setup(NamedTuple):
    name: str
    device: torch.device
    simulated: bool
    forced_backend: str | None  # The only one to test, and the one that models are tied to.
    own_backend: str  # A run in which this one refuses everything has failed.


def current():
    name = Choice.name or ("cuda" if torch.cuda.is_available() else "cpu")
    forced = Choice.backend or ("triton" if name == INTERPRETER else None)
    own = forced or _OWN_BACKENDS.get(name, "portable")
    return Setup(name, torch.device(_TYPES.get(name, name)), name in _TYPES, forced, own)


def choose(name, backend):
    """Make the device ready, or refuse: an absent device must not skip to green."""
    Choice.name, Choice.backend = name, backend
    if name == INTERPRETER:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        problem = _problem(name) if name else None
    except (AssertionError, ImportError, RuntimeError) as error:
        problem = str(error).strip().partition("\n")[0]
    if problem:
        raise pytest.UsageError(f"--device {name}: {problem}")
    if backend is not None:
        from optimum.attune.backends import registry

        try:
            registry.require_known(backend, "--backend")
        except registry.BackendError as error:
            raise pytest.UsageError(str(error)) from None


def _problem(name):
    if name == HPU_SIM:
        from tests import hpu_sim

        hpu_sim.install()
    elif name == INTERPRETER:
        import triton  # noqa: F401
    elif name == "cuda" and not torch.cuda.is_available():
        return "torch finds no CUDA device"
    elif name == "hpu":
        from optimum.attune.backends.hpu import bridge

        if isinstance(found := bridge.find(), str):
            return found
    elif Choice.backend is not None:
        from optimum.attune.backends import registry

        registry.all_backends()  # Another distribution's backend may bring its device with it.
    device = current().device
    if device.index is not None:
        return "give a type of device, without an index"
    torch.ones(1, device=device).cpu()
    return None
