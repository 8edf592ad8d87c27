import itertools

import pytest
import torch

from optimum.attune import BackendError
from optimum.attune.backends import registry
from tests import devices
from tests.matrix.cells import MODELS
from tests.matrix.recorder import REFUSED


@pytest.fixture(autouse=True)
def _interpreter_only_by_name(monkeypatch):
    if devices.Choice.name != devices.INTERPRETER:
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(registry, "_choices", {})


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pytest_collection_modifyitems(items):
    """Cells that compile go first, models leading. A worker takes two tests at a time, so quick ones go between."""
    if devices.Choice.name is None:
        return
    cells = {item: item.callspec.params.get("cell") for item in items if hasattr(item, "callspec")}
    cells = {item: cell for item, cell in cells.items() if isinstance(cell, tuple)}  # A test may have no cells.
    own = devices.current().own_backend
    slow = [item for item, cell in cells.items() if (cell.subject in MODELS or cell.backend == own)]
    slow.sort(key=lambda item: cells[item].subject not in MODELS)
    quick = [item for item in items if item not in slow]
    items[:] = filter(None, itertools.chain(*itertools.zip_longest(slow, quick)))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """The registry alone decides what is unsupported: a refusal by the cell's backend skips it, with the reasons."""
    try:
        return (yield)
    except BackendError as error:
        cell = pyfuncitem.funcargs.get("cell")
        if (
            cell is None
            or not str(error).startswith(f"backend {cell.backend!r} cannot run")
            or "check raised" in str(error)
        ):
            raise
        pytest.skip(REFUSED + str(error).partition(" call: ")[2])
