import json
import os
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from .cases import CASES
from .running import run
from .saved_models import save_model


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` is `make(folder)`, which runs in one of pytest's workers for all of them."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "examples"

    def result_of(name, make):
        folder = root / name
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.pt").exists():
                torch.save(make(folder), root / f"{name}.pt")
            return torch.load(root / f"{name}.pt", weights_only=True)

    return result_of


@pytest.fixture(scope="session")
def saved(once):
    return lambda model_type: once(f"model-{model_type}", lambda folder: str(save_model(folder, model_type)))


@pytest.fixture(scope="session")
def arguments(saved):
    """Those of `run` for a case."""

    def of(name, output):
        case = CASES[name]
        return [case.script, saved(case.model_type), str(output), *case.flags.split()]

    return of


@pytest.fixture(scope="session")
def alone(once, arguments):
    """A case's run in one process."""

    def result(name, stock=False):
        return once(f"{name}-stock" if stock else name, lambda folder: run(*arguments(name, folder), stock=stock))

    return result


@pytest.fixture(scope="session")
def torchrun(pytestconfig):
    """Runs jobs on the loopback interface, and returns each rank's results."""

    def launch(processes, jobs, folder):
        (folder / "jobs.json").write_text(json.dumps(jobs))
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", "tests.examples.worker", str(folder)]
        with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=os.environ | settings) as process:
            try:
                assert process.wait(timeout=600) == 0
            finally:
                process.terminate()  # Unlike a kill, this lets torchrun end its workers.
        return [torch.load(folder / f"rank-{rank}.pt", weights_only=True) for rank in range(processes)]

    return launch
