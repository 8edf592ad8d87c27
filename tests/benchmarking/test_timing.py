import gc
import time

import pytest
import torch

from optimum.attune.benchmarking import meters
from optimum.attune.benchmarking.timing import time_rivals


class QueuedDevice(meters.Meter):
    """A simulated accelerator: its work takes time only when it is waited for."""

    now = queued = 0.0

    def synchronize(self):
        QueuedDevice.now, QueuedDevice.queued = self.now + self.queued, 0.0

    def elapsed(self, call, repeats=1):
        return super().elapsed(call, repeats, lambda: self.now)


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setitem(meters._METERS, "meta", QueuedDevice)
    monkeypatch.setattr(time, "perf_counter", lambda: QueuedDevice.now)

    def work(name, seconds, first=None):
        def call():
            QueuedDevice.queued += first if first and name not in work.log else seconds
            work.log.append(name)
            return name

        return call

    work.log = []
    return work


def test_samples_are_synchronised_warm_and_alike_for_all(launch):
    timings = time_rivals({"a": launch("a", 0.003, first=5.0), "b": launch("b", 0.009)}, "meta", memory=False)
    assert timings["a"].first_call == pytest.approx(5.0)
    assert timings["a"].samples == pytest.approx([0.003] * 24)
    assert timings["b"].samples == pytest.approx([0.009] * 24)
    assert timings["a"].calls_per_sample == timings["b"].calls_per_sample == 7


def test_every_round_holds_every_rival_in_changing_order(launch):
    done = []
    rivals = {name: launch(name, 1.0) for name in "abc"}
    time_rivals(rivals, "meta", min_rounds=40, progress=lambda *counts: done.append(counts))
    rounds = ["".join(launch.log[start:][:3]) for start in range(-120, 0, 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) > 2
    assert done == [(count, 40) for count in range(41)]


def test_a_rival_that_fails_late_or_is_rejected_is_left_out(launch):
    calls_left = iter(range(5))
    rivals = {"late": lambda: next(calls_left) / 1, "wrong": launch("wrong", 1.0), "good": launch("good", 1.0)}
    failed = []

    def inspect(name, result):
        assert result != "wrong"

    timings = time_rivals(rivals, "meta", inspect=inspect, on_error=lambda name, error: failed.append(name))
    assert (list(timings), failed) == (["good"], ["wrong", "late"])
    with pytest.raises(ZeroDivisionError):
        time_rivals({"bad": lambda: 1 / 0}, "meta")
    assert gc.isenabled()


def test_peak_memory_counts_what_a_call_held_and_let_go(device):
    meter, size = meters.meter_for(device), 64 * 2**20
    held_before = torch.ones(size, dtype=torch.uint8, device=device)
    peak = meter.peak_memory(lambda: held_before.clone().numel())
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert peak == pytest.approx(size, rel=0.1)
    assert meter.peak_memory(lambda: None) < size / 10
    assert meter.hardware() not in ("", device.type)


def test_own_clock_leaves_out_waiting_for_a_core_on_one_thread_only(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0)
    monkeypatch.setattr(meters, "_seconds_waited_for_a_core", lambda: 3.0)
    for threads, reading in ((1, 7.0), (2, 10.0)):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        assert meters.meter_for("cpu").own_clock() == reading


def test_no_sample_pays_for_the_depth_of_its_callers_stack():
    resource = pytest.importorskip("resource")
    faults = []

    def below(depth, call):
        return below(depth - 1, call) if depth else call()

    def rival():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(200):
            below(300, int)  # further than one chunk of frames reaches
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    time_rivals({"deep": rival}, "cpu", min_rounds=3, max_rounds=3, sample_seconds=1e-6, memory=False)
    assert min(faults[-3:]) < 100
