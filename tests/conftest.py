import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from tests import devices, interpreter

HERE = Path(__file__).parent
MATRIX, SIMULATED = HERE / "matrix", HERE / "hpu_sim"
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    interpreter.quicken()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    add = parser.getgroup("attune test matrix").addoption
    with contextlib.suppress(ValueError):  # The benchmark suites have the same option.
        add("--device", help="cpu, cuda, hpu, hpu-sim, triton-interpreter, or another type of device: run its matrix")
    add("--backend", help="test this backend alone")
    add(
        "--matrix-results",
        type=Path,
        default=HERE.parent / "build" / "matrix",
        metavar="FOLDER",
        help="where a run with --device or --backend writes its result (default: build/matrix)",
    )


def pytest_configure(config):
    name, backend = config.getoption("device", None), config.getoption("backend")
    devices.choose(name, backend)
    if name is None and backend is None:
        return
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = [str(MATRIX), *[str(SIMULATED)] * (name == devices.HPU_SIM)]
    if not hasattr(config, "workerinput"):
        if getattr(config.option, "maxschedchunk", 1) is None:
            config.option.maxschedchunk = 1  # xdist would give one worker a whole run of slow cells.
        from tests.matrix.recorder import Recorder

        config.pluginmanager.register(Recorder(config.getoption("matrix_results")))


def pytest_ignore_collect(collection_path):
    if collection_path.is_relative_to(SIMULATED) and devices.Choice.name != devices.HPU_SIM:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    """The other tests compute in float64 beside their inputs, which only CPUs and CUDA devices can be asked to do."""
    if devices.current().device.type not in ("cpu", "cuda"):
        others = [item for item in items if item.path.parent not in (MATRIX, SIMULATED)]
        items[:] = [item for item in items if item.path.parent in (MATRIX, SIMULATED)]
        config.hook.pytest_deselected(items=others)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and devices.current().device.type != "cuda":
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("ATTUNE_BACKEND", raising=False)
    torch.manual_seed(0)
    if state := sys.modules.get("accelerate.state"):  # The first Accelerator or Trainer fixes it for the process.
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def device():
    """The one that --device picked, else the best present."""
    return devices.current().device


def pytest_collection_finish():
    """Every full collection of garbage would walk all that torch and transformers have imported."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is never collected as a leak.
