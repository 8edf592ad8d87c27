"""`validate` around its processes, and its file on the dashboard. The checks themselves run on the simulated Gaudi."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from optimum import attune
from optimum.attune.benchmarking.matrix import FAILED, NOT_RUN, PASSED, UNSUPPORTED, Cell, MatrixRun, stored_matrix
from optimum.attune.benchmarking.validation import __main__ as worker
from optimum.attune.benchmarking.validation import run
from optimum.attune.benchmarking.validation.file import save_validation
from optimum.attune.commands import validate
from tests.commands.test_dashboard import embedded

CELL = Cell("attention", "hpu", "bfloat16", "causal")


@pytest.fixture
def few_checks(monkeypatch):
    """One operation, a tiny bench, and the worker in this process."""

    def start(command, **options):
        worker.main(*command[3:])
        return subprocess.CompletedProcess(command, 0, stderr=b"")

    case = run.cases()["attention", "right padding"]
    monkeypatch.setattr(run, "cases", lambda: {("attention", "right padding"): case})
    monkeypatch.setattr(run, "CONFIGS", {})
    monkeypatch.setattr(run, "_ON_THE_HOST", run._SIMULATED)
    monkeypatch.setattr(run.measure, "TIMED_SECONDS", 0)
    monkeypatch.setattr(run.measure, "MIN_ROUNDS", 2)
    monkeypatch.setattr(validate.subprocess, "run", start)


def test_the_dashboard_shows_the_matrix_and_stock_against_patched(cli, few_checks, tmp_path, monkeypatch):
    outcome = cli("validate", "--device", "cpu", "-o", file := tmp_path / "sent" / "mine.json")
    assert (outcome.code, "4 passed" in outcome.out) == (0, True)
    assert list(file.parent.iterdir()) == [file]
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))  # As a mail program may save it.

    monkeypatch.undo()
    assert cli("dashboard", file.parent, "-o", tmp_path / "page.html").code == 0
    page = embedded(tmp_path / "page.html")
    assert [row["subject"] for row in page["matrix"]["rows"]] == ["attention", "Llama against stock"]
    assert [[it["name"] for it in case["rivals"]] for case in page["setups"][0]["cases"]] == [["stock", "patched"]] * 2


@pytest.mark.parametrize(("factor", "words"), [(1.05, "error 5.0e-02"), (torch.nan, "not finite"), (None, "TypeError")])
def test_a_wrong_backend_fails(factor, words, cli, few_checks, with_backend, tmp_path, monkeypatch):
    class Wrong(attune.Backend):
        name = "cpu"

        def attention(self, q, k, v, **options):
            return attune.ops.attention(q, k, v, **options, backend="reference") * factor

    with_backend(Wrong, replace=True)
    monkeypatch.setattr(run._Bench, "checks", lambda bench: {})
    outcome = cli("validate", "--device", "cpu", "-o", tmp_path / "mine.json")
    assert (outcome.code, "2 failed" in outcome.out, words in outcome.out) == (1, True, True)


@pytest.mark.parametrize(
    ("cell", "status", "code"), [(PASSED, 0, 0), (UNSUPPORTED, 0, 1), (NOT_RUN, -6, 1), (None, 1, 1)], ids=str
)
def test_a_gaudi_gets_a_process_for_each_mode_and_a_crash_is_recorded(cell, status, code, cli, tmp_path, monkeypatch):
    def start(command, env, **options):
        mode = ("eager", "lazy")[int(env["PT_HPU_LAZY_MODE"])]
        if cell is not None:
            save_validation(
                [stored_matrix(MatrixRun("hpu", (CELL._replace(outcome=cell),), mode=mode))], Path(command[-1])
            )
        return subprocess.CompletedProcess(command, status, stderr=b"noise\nsynStatus 26\n")

    monkeypatch.setattr(validate, "_device", lambda name: torch.device("hpu", 0))
    monkeypatch.setattr(validate.subprocess, "run", start)
    assert cli("validate", "-o", tmp_path / "mine.json").code == code
    parts = json.loads((tmp_path / "mine.json").read_text())["parts"]
    assert [part["mode"] for part in parts] == ["eager", "lazy"]
    failures = [it["reason"] for it in parts[1]["cells"] if it["outcome"] == FAILED]
    assert failures == [f"exit status {status}: synStatus 26"] * bool(status)


def test_bad_arguments_are_named(cli, tmp_path):
    assert "must name a .json file" in cli("validate", "-o", tmp_path).error
    assert "--mode is for a Gaudi" in cli("validate", "--device", "cpu", "--mode", "lazy").error
    assert "there is no 'abacus'" in cli("validate", "--device", "abacus").error


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"version": 2}, "upgrade"), ({"parts": []}, "1 to 16"), ({"parts": [7]}, "not benchmark results")],
)
def test_a_damaged_file_is_named(fields, words, cli, tmp_path):
    (tmp_path / "sent.json").write_text(json.dumps({"format": "attune-validation", "version": 1} | fields))
    problems = cli("dashboard", tmp_path, "--json").err
    assert "skipped sent.json" in problems
    assert words in problems
