"""What is particular to the CPU's recurrences: threads, forks, replayed states and Numba."""

import functools
import math
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from optimum.attune.backends import registry
from optimum.attune.backends.base import Call
from optimum.attune.backends.cpu.recurrences import gated, launching, wkv4
from optimum.attune.backends.cpu.recurrences.lanes import LANES, load_part, store_part
from optimum.attune.backends.cpu.recurrences.launching import exp, kernel
from tests.ops.recurrences.cases import Case, each_gated_operation, each_operation
from tests.ops.recurrences.oracle import check, evaluate, on_backend
from tests.ops.targets import Target

CPU = Target("cpu", "cpu")


@pytest.fixture
def threads_used(monkeypatch):
    """Lets any call use threads, and lists each launch's. All start before any works, so each has its turn."""
    launches, before = [], torch.get_num_threads()

    def launch(compiled, threads, *arguments):
        seen, barrier = set(), threading.Barrier(threads, timeout=30)
        launches.append(seen)

        def watched(*arguments):
            seen.add(threading.get_ident())
            barrier.wait()
            compiled(*arguments)

        launching.launch(watched, threads, *arguments)

    monkeypatch.setattr(launching, "THREAD_WORK", 1)
    monkeypatch.setattr(gated, "launch", launch)
    monkeypatch.setattr(wkv4, "launch", launch)
    yield launches
    torch.set_num_threads(before)


def results_of(case):
    return evaluate(on_backend(case.operation, "cpu"), case.build("cpu", torch.float32))


@each_operation
@pytest.mark.parametrize("shape", [{"packed": (70, 0, 3, 100)}, {"batch": 1, "heads": 3}, {"length": 1}], ids=str)
def test_torch_sets_the_number_of_threads_and_no_bit_depends_on_it(operation, shape, threads_used):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(results_of(Case(operation, **shape)))
        assert [len(launch) for launch in threads_used] == [threads, threads]
        threads_used.clear()
    torch.testing.assert_close(*results, rtol=0, atol=0)


@each_operation
def test_a_small_call_wakes_no_thread(operation, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(launching, "_pool", None)
    check(CPU, Case(operation, length=1))


def test_one_thread_does_it_all_when_no_other_can_start(monkeypatch):
    closed = ThreadPoolExecutor()
    closed.shutdown()
    monkeypatch.setattr(launching, "_pool", closed)
    monkeypatch.setattr(wkv4, "threads_for", lambda work: 4)
    check(CPU, Case("wkv4"))


class Outputs(torch.utils.data.Dataset):
    def __init__(self, operation):
        self.case = Case(operation, length=20, loss=())

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return results_of(self.case)["out"]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@each_operation
def test_a_forked_worker_gets_threads_of_its_own(operation, threads_used, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    data = Outputs(operation)
    in_parent = data[0]
    assert len(threads_used[0]) == 2
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (in_worker,) = torch.utils.data.DataLoader(data, batch_size=None, **options)
    assert torch.equal(in_worker, in_parent)


@each_operation
def test_callers_on_several_threads_share_nothing(operation, monkeypatch):
    monkeypatch.setattr(launching, "THREAD_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    cases = [Case(operation, length=length) for length in range(300, 306)]
    with ThreadPoolExecutor(3) as callers:
        together = list(callers.map(results_of, cases))
    torch.testing.assert_close(together, [results_of(case) for case in cases], rtol=0, atol=0)


@each_gated_operation
def test_replayed_states_equal_held_ones(operation, monkeypatch):
    case = Case(operation, packed=(16 * 15, 0, 16 * 5 + 1, 7, 16 * 11 - 1))
    held = results_of(case)
    monkeypatch.setattr(gated, "HISTORY_ELEMENTS", 1)
    torch.testing.assert_close(results_of(case), held, rtol=0, atol=0)


def test_wkv4_in_many_blocks_of_channels(monkeypatch):
    monkeypatch.setattr(wkv4, "MAX_WIDTH", LANES)
    check(CPU, Case("wkv4", channels=3 * LANES + 5, length=150))


@each_gated_operation
def test_the_caller_keeps_its_subnormal_numbers(operation):
    smallest = sys.float_info.min
    for length in (1, 20):
        results_of(Case(operation, length=length))
        assert smallest / 2 > 0


@functools.cache
def exponentiate():
    """From a string, so that Numba has no folder for its cache."""
    source = "def run(out, x):\n for i in range(0, len(x), LANES):\n  store_part(out, (i,), exp(load_part(x, (i,))))"
    names = {"LANES": LANES, "exp": exp, "load_part": load_part, "store_part": store_part}
    exec(source, names)
    return kernel(names["run"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_is_right_to_the_last_bits_and_stops_at_the_end_of_a_row(dtype):
    limits = np.finfo(dtype)
    ends = [0, -math.inf, limits.min, math.nan, math.inf, 1e4]
    x = np.concatenate([np.linspace(math.log(limits.tiny) + 1, 80, 10_000), ends]).astype(dtype)
    room = np.full(len(x) + LANES, 7, dtype)
    exponentiate()(room[: len(x)], x)
    np.testing.assert_allclose(room[:10_000], np.exp(x[:10_000].astype(np.float64)), rtol=3 * limits.eps)
    np.testing.assert_array_equal(room[10_000:10_004], [1, 0, 0, math.nan])
    assert not np.isfinite(room[10_004 : len(x)]).any()
    assert (room[len(x) :] == 7).all()


def test_without_numba_portable_runs_the_recurrences_and_cpu_says_why(monkeypatch):
    call = Call("wkv4", torch.device("cpu"), torch.float32, 1, 1)
    assert registry.verdicts(call)[0].backend == "cpu"
    monkeypatch.setitem(sys.modules, "numba", None)
    assert registry.verdicts(call)[0].backend == "portable"
    assert "Numba cannot be imported" in registry.verdict("cpu", call).reasons[0]
    assert not registry.verdict("cpu", call._replace(operation="attention")).reasons
