"""The statistics, on simulated timings whose truth is known."""

import numpy as np
import pytest

from optimum.attune.benchmarking.compare import compare_runs
from optimum.attune.benchmarking.intervals import t_quantile, time_ratio
from optimum.attune.benchmarking.results import Benchmark, Run
from optimum.attune.benchmarking.verdicts import SLOWER, judge

TRIALS = 100


def timed(logs, name="a", **fields):
    return Benchmark.from_samples(np.exp(logs).tolist(), name=name, case=name, rival=name, **fields)


def drift(random, count, memory, size):
    """Autoregressive noise of standard deviation `size`."""
    values = [random.normal(0, size)]
    for shock in random.normal(0, size * (1 - memory**2) ** 0.5, count - 1):
        values.append(memory * values[-1] + shock)
    return np.array(values)


def jitter(random, count):
    """1% noise, and one sample in twenty interrupted."""
    return random.normal(0, 0.01, count) + (random.random(count) < 0.05) * random.exponential(0.5, count)


@pytest.mark.parametrize(
    ("confidence", "degrees", "tabulated"),
    [(0.95, 1, 12.706), (0.95, 7, 2.365), (0.99, 5, 4.032), (0.999, 29, 3.659), (0.95, 1000, 1.962)],
)
def test_t_matches_the_tables(confidence, degrees, tabulated):
    assert t_quantile(confidence, degrees) == pytest.approx(tabulated, abs=1e-3)


@pytest.mark.parametrize("memory", [0.0, 0.9, 0.99])
def test_separate_runs_are_covered_despite_drift(memory):
    random = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        base, head = (timed(drift(random, 200, memory, 0.05) + jitter(random, 200)) for _ in range(2))
        ratio = time_ratio(base, head, 0.95)
        covered += ratio.low <= 1 <= ratio.high
    assert covered >= 90


def test_pairing_finds_three_percent_under_ten_percent_of_drift():
    random = np.random.default_rng(1)
    flagged = {0.0: 0, 0.03: 0}
    for _ in range(TRIALS):
        machine = drift(random, 100, 0.95, 0.1)
        for slowdown in flagged:
            base = timed(machine + jitter(random, 100), interleaving="x")
            head = timed(machine + jitter(random, 100) + np.log1p(slowdown), interleaving="x")
            flagged[slowdown] += judge(base, head).verdict == SLOWER
    assert flagged == {0.0: 0, 0.03: TRIALS}


def test_only_rounds_with_the_same_mark_are_paired():
    logs = np.linspace(0, 1, 16)
    marks = [("x", "x"), ("x", "y"), (None, None)]
    ratios = [time_ratio(timed(logs, interleaving=a), timed(logs, interleaving=b), 0.95) for a, b in marks]
    assert [ratio.paired for ratio in ratios] == [True, False, False]


def test_many_samples_from_few_processes_count_as_few():
    random = np.random.default_rng(2)
    covered = 0
    for _ in range(TRIALS):
        base, head = (
            timed(np.repeat(random.normal(0, 0.03, 3), 40) + jitter(random, 120), interleaving="x", batches=3)
            for _ in range(2)
        )
        ratio = time_ratio(base, head, 0.95)
        covered += ratio.low <= 1 <= ratio.high
    assert covered >= 90


def test_thirty_noisy_benchmarks_rarely_raise_a_false_alarm():
    random = np.random.default_rng(3)

    def run():
        return Run(tuple(timed(random.normal(0, 0.1, 16), str(name), interleaving="x") for name in range(30)))

    assert sum(compare_runs(run(), run()).count(SLOWER) > 0 for _ in range(40)) <= 3


def test_one_interrupted_round_of_five_does_not_hide_a_slowdown():
    logs = np.log([2.85, 1.0, 1.02, 0.98, 0.99])
    judgement = judge(timed(logs), timed(logs[::-1] + np.log(1.25)))
    assert (judgement.verdict, judgement.ratio.low > 1.2) == (SLOWER, True)
