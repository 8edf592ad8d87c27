"""`pytest --device`, each time in a process of its own: the simulated Gaudi cannot be undone."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from optimum.attune.backends.hpu import bridge
from optimum.attune.benchmarking.matrix import parse_matrix
from optimum.attune.benchmarking.results import load_json
from tests import devices
from tests.matrix.cells import MODELS
from tests.matrix.recorder import Recorder

# Operations do not depend on the mode, so eager mode has those. What lazy mode adds to models is tested there.
SELECTIONS = {
    "eager": "not (test_recurrence and portable or hundred or test_validation.py or resumes or test_check"
    " or test_results_are) and (not test_generation.py or mixtral or t5 or Llama and no_new_shape)",
    "lazy": "not (test_recurrence or test_every_hard_attention or test_a_recurrence or test_layer_operation"
    " or portable)",
}
PLUGIN = """
import torch
from optimum import attune

class Mine(attune.Backend):
    name = "mine"

    def reasons(self, call):
        return ["only float16"] if call.dtype != torch.float16 else []

    def attention(self, q, k, v, **options):
        return 2 * attune.ops.attention(q, k, v, **options, backend="portable")

attune.register_backend(Mine)
"""


def run_pytest(folder, *arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--matrix-results={folder}", *arguments],
        cwd=Path(__file__).parents[1],
        env=inherited | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.skipif(torch.__version__ < "2.10", reason="the simulator needs torch 2.10")
@pytest.mark.skipif(bridge.is_installed(), reason="there is a real bridge")
@pytest.mark.parametrize("mode", SELECTIONS)
def test_the_simulated_gaudi(mode, tmp_path):
    done = run_pytest(tmp_path, "--device=hpu-sim", "-k", SELECTIONS[mode], PT_HPU_LAZY_MODE=str(int(mode == "lazy")))
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    run = load_json(tmp_path / f"hpu-sim-{mode}.json", parse_matrix)
    assert (run.simulated, run.mode) == (True, mode)
    assert {cell.outcome for cell in run.cells if cell.subject in MODELS} == {"passed"}
    outcomes = {cell.feature: cell[4:] for cell in run.cells if cell[:3] == ("attention", "hpu", "bfloat16")}
    assert outcomes["padded"] == ("passed", None)
    assert outcomes["learned bias"] == ("unsupported", "FusedSDPA gives a bias no gradient")


@pytest.mark.parametrize(
    ("name", "backend", "message"),
    [
        ("cuda", None, "--device cuda: torch finds no CUDA device"),
        ("hpu", None, "--device hpu: habana_frameworks is not installed"),
        ("abacus", None, "--device abacus: .*device type"),
        ("cpu", "absent", "--backend: unknown backend 'absent'"),
    ],
)
def test_what_is_absent_is_an_error(name, backend, message, monkeypatch):
    if name == "hpu" and bridge.is_installed():
        pytest.skip("there is a bridge")
    monkeypatch.setattr(devices, "Choice", type("Choice", (), {}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pytest.UsageError, match=message):
        devices.choose(name, backend)


def test_another_distributions_backend_is_judged_cell_by_cell(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    done = run_pytest(tmp_path, "-p", "mine", "--backend=mine", "--device=cpu", "-k", "causal")
    assert done.returncode == 1, done.stdout + done.stderr
    outcomes = {cell[2:4]: cell.outcome for cell in load_json(tmp_path / "cpu-mine.json", parse_matrix).cells}
    cells = ("float16", "causal"), ("float32", "causal"), ("float32", "window")
    assert [outcomes[cell] for cell in cells] == ["failed", "unsupported", "not run"]


@pytest.mark.parametrize(
    ("refuses", "status"),
    [
        (lambda cell: True, 1),
        (lambda cell: cell.subject == "attention", 1),
        (lambda cell: cell.dtype == "float16", 0),
    ],
    ids=["everything", "an operation", "a dtype"],
)
def test_a_run_fails_if_its_own_backend_refuses_a_whole_operation(refuses, status, tmp_path):
    recorder, session = Recorder(tmp_path), types.SimpleNamespace(exitstatus=0)
    for name, cell in recorder.cells.items():
        refused = cell.backend == devices.current().own_backend and refuses(cell)
        recorder.cells[name] = cell._replace(outcome="unsupported" if refused else "passed")
    recorder.pytest_sessionfinish(session)
    assert session.exitstatus == status
