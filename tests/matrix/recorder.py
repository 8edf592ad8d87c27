"""Collects the cells' outcomes, from any number of workers, into one result file."""

import os
from importlib import metadata

import pytest
import torch

from optimum.attune.backends import registry
from optimum.attune.backends.devices import defers_work
from optimum.attune.benchmarking.matrix import FAILED, NOT_RUN, PASSED, UNSUPPORTED, MatrixRun, save_matrix
from optimum.attune.benchmarking.results import file_name_part
from perf import store
from tests import devices
from tests.matrix.cells import OPERATIONS, model_cells, name_of, operation_cells

REFUSED = "unsupported: "


def _commit():
    try:
        given = os.environ.get("ATTUNE_PERF_COMMIT")
        found = store.parse_commit(given) if given else store.describe_working_tree(store.REPOSITORY)
    except ValueError as error:
        raise pytest.UsageError(f"ATTUNE_PERF_COMMIT: {error}") from None
    except store.GitError:
        return {}
    return {"commit": found["commit"], "dirty": found.get("dirty", False)}


def _refusals(cells, backend):
    """Where skipped cells would make a broken backend look sound, as when only FusedSDPA fails to load."""
    own = [cell for cell in cells if cell.backend == backend]
    ran = [cell for cell in own if cell.outcome != NOT_RUN]
    if ran and all(cell.outcome == UNSUPPORTED for cell in ran):
        return [f"every cell: {ran[0].reason}"]
    implemented = [name for name in OPERATIONS if hasattr(registry.all_backends()[backend], name)]
    groups = [[cell for cell in own if cell.subject == name] for name in implemented]
    refused = [group[0] for group in groups if group and all(cell.outcome == UNSUPPORTED for cell in group)]
    return [f"every cell of {cell.subject}: {cell.reason}" for cell in refused]


class Recorder:
    def __init__(self, folder):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise pytest.UsageError(f"--matrix-results: {error}") from None
        self.folder, self.commit, self.messages = folder, _commit(), []
        self.cells = {name_of(cell): cell for cell in (*operation_cells(), *model_cells())}

    def pytest_runtest_logreport(self, report):
        path, _, name = report.nodeid.removesuffix("]").partition("[")
        if "matrix/" not in path or (cell := self.cells.get(name)) is None:
            return
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else str(report.longrepr)
            self.cells[name] = cell._replace(outcome=FAILED, reason=message.partition("\n")[0][:300])
        elif report.skipped and REFUSED in report.longrepr[2]:
            self.cells[name] = cell._replace(outcome=UNSUPPORTED, reason=report.longrepr[2].partition(REFUSED)[2])
        elif report.passed and report.when == "call":
            self.cells[name] = cell._replace(outcome=PASSED)

    def pytest_sessionfinish(self, session):
        setup, cells = devices.current(), tuple(self.cells.values())
        if all(cell.outcome == NOT_RUN for cell in cells):
            return
        for refusal in _refusals(cells, setup.own_backend):
            self.messages.append(f"FAILED: backend {setup.own_backend!r} refused {refusal}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

        facts = store.describe_setup(setup.device, torch.get_num_threads())
        versions = {name: version for name, version in facts["versions"].items() if name != "triton"}
        if setup.own_backend == "triton":
            versions["triton"] = metadata.version("triton")
        mode = ("lazy" if defers_work(setup.device) else "eager") if setup.device.type == "hpu" else None
        run = MatrixRun(
            setup.name, cells, setup.simulated, mode, facts["hardware"], versions, time=store.now(), **self.commit
        )
        path = self.folder / f"{file_name_part(' '.join(filter(None, (run.name, devices.Choice.backend))))}.json"
        save_matrix(run, path)
        self.messages.append(f"the matrix for {run.name}{' (simulated)' * run.simulated} is in {path}")

    def pytest_terminal_summary(self, terminalreporter):
        for message in self.messages:
            terminalreporter.write_line(message)
