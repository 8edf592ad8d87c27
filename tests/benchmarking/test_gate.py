"""The real gate on throwaway repositories. Their package brings a simulated clock, so that no test is timed."""

import os
import shutil
import sys

import pytest
import torch

from optimum.attune.benchmarking.compare import compare_runs
from optimum.attune.benchmarking.results import load_run
from optimum.attune.benchmarking.verdicts import SLOWER
from perf.experiment.planting import SLOWDOWN, commit_everything
from perf.gate import measure
from perf.gate.command import main
from perf.gate.measure import Effort, run_gate, watched_benchmarks
from perf.gate.sides import Answer, Side
from perf.store import REPOSITORY, git

PACKAGE = """
import time
import torch
from . import cost
from .cost import SECONDS

now = 0.0
time.perf_counter = lambda: now
torch.get_num_threads = lambda: 2  # So that the stopwatch reads that clock and nothing else.

def patch(model):
    generate, results = model.generate, []

    def costly(*args, **kwargs):
        global now
        now += SECONDS
        torch.ones(getattr(cost, "BYTES", 0), dtype=torch.uint8)
        results[:] = results or [generate(*args, **kwargs)]
        return results[0]

    model.generate = costly
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "a repository" / "optimum" / "attune"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(PACKAGE)
    (folder / "cost.py").write_text("SECONDS = 0.25")
    commit_everything(folder.parents[1])
    return folder


@pytest.fixture
def gate(package, capsys):
    def run(*arguments):
        options = ["--device=cpu", "--max-pairs=2", "--only=generate"]
        return main([*options, *map(str, arguments)], package.parents[1]), *capsys.readouterr()

    return run


def test_each_side_runs_its_own_revision_and_the_checkout_is_untouched(gate, package, tmp_path):
    (package / "cost.py").write_text("SECONDS = 0.2575")

    def contents():
        return {path: path.read_bytes() for path in package.parents[1].rglob("*") if path.is_file()}

    before = contents()
    code, out, _ = gate("HEAD", "--output", tmp_path / "out")
    assert (code, contents()) == (1, before)
    assert "1.030 to 1.030" in out
    base, head = (load_run(tmp_path / "out" / f"{side}.json") for side in ("base", "head"))
    assert (base.benchmarks[0].median, head.benchmarks[0].median) == (0.25, 0.2575)
    assert (base.commit, base.dirty, head.dirty) == (git(package, "rev-parse", "HEAD").decode().strip(), False, True)
    (judgement,) = compare_runs(base, head).judgements
    assert (judgement.verdict, judgement.ratio.paired) == (SLOWER, True)


@pytest.mark.skipif(sys.platform != "linux", reason="a CPU's peak memory is known on Linux only")
def test_more_memory_in_the_same_time_fails(gate, package):
    for megabytes in (40, 160):
        (package / "cost.py").write_text(f"SECONDS = 0.25; BYTES = {megabytes} * 2**20")
        if megabytes == 40:
            commit_everything(package.parents[1])
    code, out, _ = gate("HEAD")
    assert (code, out.splitlines()[-1]) == (1, "Regression: 0 of 1 slower by more than 2%, 1 with more memory.")


def test_an_accelerators_pairs_load_together_and_end_one_by_one(monkeypatch):
    events = []

    class Recorded(Side):
        def __init__(self, name, device):
            self.name = name

        def tell(self, method, *arguments):
            events.append(method)

        def answer(self):
            events.append("loaded")
            return Answer(None, None)

        def close(self):
            events.extend(["closed"] * (vars(self).pop("name", None) is not None))

    monkeypatch.setattr(measure, "Side", Recorded)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4), raising=False)
    for sides, together in measure._fresh_pairs({"base": "a", "head": "b"}, torch.device("cuda"), 1, Effort(6, 3)):
        events.append((sides[0].name, together))
    base_first, head_first = ([(name, False), "closed", "closed"] for name in ("base", "head"))
    two_pairs, one_pair = (["load"] * sides + ["loaded"] * sides for sides in (4, 2))
    assert events == [*two_pairs, *base_first, *head_first, *one_pair, *base_first]


def test_identical_code_passes_as_soon_as_that_is_clear(package):
    cpu, effort = torch.device("cpu"), Effort(min_pairs=2)
    benchmarks = watched_benchmarks(cpu, ["generate"])
    (judgement,) = run_gate(package.parents[1], "HEAD", benchmarks, cpu, effort=effort).judgements
    assert (judgement.verdict, judgement.head.batches) == ("unchanged", 2)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("SECONDS = ", "head cannot be imported: "),
        ("import os; os._exit(3)", "head died with exit code 3"),
        ("SECONDS = 'long'", "failed on head: TypeError"),
    ],
)
def test_a_broken_working_tree_does_not_pass(gate, package, source, cause):
    (package / "cost.py").write_text(source)
    code, _, err = gate("HEAD")
    assert (code, cause in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "cannot find the commit"),
        (["--", "--all"], "cannot find the commit"),
        (["--only=?", "HEAD"], "'?'"),
    ],
)
def test_bad_arguments_are_named(gate, arguments, cause):
    code, _, err = gate(*arguments)
    assert (code, cause in err) == (2, True)


def test_the_real_package_runs_with_the_experiments_slowdown(tmp_path):
    folder = shutil.copytree(REPOSITORY / "optimum" / "attune", tmp_path / "optimum" / "attune")
    commit_everything(tmp_path)
    with (folder / "__init__.py").open("a") as source:
        source.write(SLOWDOWN.format(share=0.03))
    cpu = torch.device("cpu")
    (watched,) = watched_benchmarks(cpu, ["generate"])
    (judgement,) = run_gate(tmp_path, "HEAD", [watched], cpu, effort=Effort(1, 1, 0.0)).judgements
    assert (watched.errors, judgement.ratio.paired, judgement.head.rounds) == ({}, True, 3)
    assert judgement.verdict == "too noisy to judge"  # One pair of processes proves nothing.
