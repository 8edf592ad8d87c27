"""Options of the suites, and their link to pytest-benchmark and to the stored results."""

import argparse
import contextlib
import os
from pathlib import Path

import pytest
import torch

from optimum.attune.benchmarking.meters import best_device
from optimum.attune.benchmarking.results import Run
from perf import store
from perf.cases import cases_for
from perf.first_call import fill_caches
from perf.summary import summary_lines

OUTCOMES = pytest.StashKey[dict]()
COMMIT = pytest.StashKey[dict]()
STORED_IN = pytest.StashKey[Path]()


def pytest_addoption(parser):
    add = parser.getgroup("attune benchmarks").addoption
    with contextlib.suppress(ValueError):  # The tests have this option too.
        add("--device", help="where to measure (default: the best device present)")
    add("--threads", type=int, default=1, help="torch's CPU threads (default: 1)")
    add("--skip-rival", action="append", default=[], metavar="NAME", help="leave a rival out; may be repeated")
    add("--store", type=Path, metavar="FOLDER", help="add the results to this folder, after each case")
    add(
        "--commit",
        default=os.environ.get("ATTUNE_PERF_COMMIT"),
        help=f"where there is no repository: the output of git log -1 --format='{store.COMMIT_FORMAT}'".replace(
            "%", "%%"
        ),
    )
    add("--dirty", action=argparse.BooleanOptionalAction, help="whether the code differs from that commit")


def _device(config):
    return torch.device(config.getoption("device") or best_device())


def _commit(config):
    try:
        given = config.getoption("commit")
        commit = store.parse_commit(given) if given else store.describe_working_tree(store.REPOSITORY)
    except ValueError as error:
        raise pytest.UsageError(f"--commit: {error}") from None
    except store.GitError as error:
        if config.getoption("store"):
            raise pytest.UsageError(f"results are stored by commit; pass --commit, since git says: {error}") from None
        commit = {}
    dirty = config.getoption("dirty")
    return commit if dirty is None else {**commit, "dirty": dirty}


def _setup(config):
    return store.describe_setup(_device(config), config.getoption("threads"))


def pytest_configure(config):
    if config.getoption("threads") < 1:
        raise pytest.UsageError("--threads must be at least 1")
    try:
        torch.empty(1, device=_device(config))
    except (AssertionError, RuntimeError, ImportError) as error:
        raise pytest.UsageError(f"--device: {error}") from None
    config.stash[OUTCOMES] = {}
    config.stash[COMMIT] = _commit(config)


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = [case for case in cases_for(_device(metafunc.config)).values() if case.suite == metafunc.module.SUITE]
        metafunc.parametrize("case", cases, ids=[case.title for case in cases])


@pytest.fixture(scope="session")
def wanted(pytestconfig):
    return lambda rival: rival not in pytestconfig.getoption("skip_rival")


@pytest.fixture(scope="session")
def device(request, wanted):
    """The device, with the selected cases' kernels compiled."""
    torch.set_num_threads(request.config.getoption("threads"))
    cases = [item.callspec.params["case"] for item in request.session.items if "case" in item.fixturenames]
    device = _device(request.config)
    fill_caches(device, [(case.name, rival) for case in cases for rival in case.compiled if wanted(rival)])
    return device


def _hand_over(benchmark, measured):
    """pytest-benchmark times one function a test, which rules out interleaving; so it is given finished samples."""
    test_name, test_id = benchmark.name, benchmark.fullname
    for row in measured:
        fields = ("case", "rival", "role", "peak_memory", "first_call", "interleaving", "facts")
        benchmark.extra_info = {"attune": {name: getattr(row, name) for name in fields}}
        benchmark.name, benchmark.fullname = f"{test_name}[{row.rival}]", f"{test_id}[{row.rival}]"
        benchmark.group = row.case
        stats = benchmark._make_stats(iterations=1)
        for sample in row.samples:
            stats.update(sample)


@pytest.fixture
def report(benchmark, pytestconfig):
    """Records a case's outcome, and only then fails the test for the rivals that failed."""
    benchmark.skipped = True  # Else it warns that its own timer was never used.

    def record(case_name, outcome):
        pytestconfig.stash[OUTCOMES][case_name] = outcome
        _hand_over(benchmark, outcome.benchmarks)
        if (folder := pytestconfig.getoption("store")) and outcome.benchmarks:
            run = Run(tuple(outcome.benchmarks), time=store.now(), **pytestconfig.stash[COMMIT], **_setup(pytestconfig))
            pytestconfig.stash[STORED_IN] = store.store(run, folder)
        if outcome.failed:
            pytest.fail("\n".join(f"{rival}: {reason}" for rival, reason in outcome.failed.items()), pytrace=False)
        if not outcome.benchmarks:
            pytest.skip("no rival can run")

    return record


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["attune"] = _setup(config)


def pytest_benchmark_update_commit_info(config, commit_info):
    if commit := config.stash[COMMIT]:
        commit_info.update(
            id=commit["commit"], time=commit["commit_time"], subject=commit["subject"], dirty=commit.get("dirty", False)
        )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if config.stash[OUTCOMES]:
        terminalreporter.section(Run((), **_setup(config)).machine)
        for line in summary_lines(config.stash[OUTCOMES]):
            terminalreporter.write_line(line)
    if STORED_IN in config.stash:
        terminalreporter.write_line(f"stored in {config.stash[STORED_IN]}")
