import pytest

from optimum.attune import BackendError
from optimum.attune.backends import registry
from tests import devices
from tests.matrix.recorder import REFUSED


@pytest.fixture(autouse=True)
def _interpreter_only_by_name(monkeypatch):
    if devices.Choice.name != devices.INTERPRETER:
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(registry, "_choices", {})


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
