"""The verdicts on the first release's recorded histories, as they are and with slowdowns planted."""

import itertools
from collections import Counter

import pytest

from optimum.attune.benchmarking.dashboard.folder import histories, read_folder
from optimum.attune.benchmarking.dashboard.summary import judged_histories, summarise
from optimum.attune.benchmarking.verdicts import NOISY, SLOWER
from perf.experiment import histories as experiment


@pytest.fixture(scope="module")
def runs():
    return experiment.first_release_runs()


def test_the_real_regressions_are_found_and_a_moved_peer_is_none(runs):
    found = summarise(judged_histories(runs))["regressions"]
    assert [(it["benchmark"], it["metric"], it["previous_commit"][:7], it["commit"][:7]) for it in found] == [
        ("attention decode B1 Tk32768 D128 eager: automatic", "time", "a84a2dc", "2f19514"),
        ("attention decode B1 Tk32768 D128 eager: sdpa", "time", "a84a2dc", "2f19514"),
        ("attention packed B16 T1024 D64 forward+backward: automatic", "time", "2f19514", "4ca6b90"),
        ("attention packed B16 T1024 D64 forward: triton", "time", "a84a2dc", "4ca6b90"),
        ("attention packed B16 T1024 D64 forward: automatic", "time", "a84a2dc", "4ca6b90"),
        ("model generate Llama-16x2048 128+128: patched", "memory", "2f19514", "18a2b94"),
    ]


def test_every_doubling_is_found_and_nine_in_ten_slowdowns_of_a_quarter(runs):
    trials = [trial for history in histories(runs) for trial in experiment.latest_runs(history)]
    doubled, quarter = (Counter(experiment.verdict_on(trial, factor) for trial in trials) for factor in (2, 1.25))
    assert doubled == {SLOWER: 150}
    assert quarter[SLOWER] >= 0.9 * 150
    assert quarter[SLOWER] + quarter[NOISY] == 150


def test_repeated_runs_of_one_commit_raise_no_alarm():
    repeats = read_folder(experiment.REPEATS)[0]
    found = experiment.alarms(list(itertools.permutations(repeats, 2)), relabel=False)
    assert found == {"pairs_of_runs": 20, "verdicts": 920, "alarms": []}
