from dataclasses import replace

import pytest

from optimum.attune.benchmarking.dashboard import regressions
from optimum.attune.benchmarking.dashboard.data import page_data

from .synthetic import make_run


def only_setup(runs):
    (setup,) = page_data(runs, [])["setups"]
    return setup


def marked(runs):
    cases = only_setup(runs)["cases"]
    rivals = (rival for case in cases for rival in case["rivals"])
    return {(rival["name"], step["run"]) for rival in rivals for step in rival["regressions"]}


def test_the_ratio_is_to_the_fastest_peer():
    (case,) = only_setup([make_run(0, noise=0)])["cases"]
    assert case["rivals"][case["best_peer"]]["name"] == "fast peer"
    assert [rival["ratio"] for rival in case["rivals"]] == [[2.0], [0.6667], None, None]
    assert case["rivals"][0]["memory"] == [pytest.approx(2**20, rel=1e-3)]


def test_runs_are_in_commit_order_across_time_zones_and_a_copy_counts_once():
    early = make_run(0, commit="aaaaaaaaa", commit_time="2026-01-01T12:00:00+09:00")
    late = make_run(1, commit="bbbbbbbbb", commit_time="2026-01-01T04:00:00Z")
    undated = make_run(2, commit=None, commit_time="yesterday")
    runs = only_setup([replace(late, dirty=True), late, early, undated, early])["runs"]
    assert [run["label"] for run in runs] == ["run 1", "aaaaaaa", "bbbbbbb", "bbbbbbb*"]


def test_other_hardware_threads_or_libraries_make_another_history():
    runs = [make_run(0), make_run(1, hardware="Other"), make_run(2, threads=2), make_run(3, versions={"torch": "3"})]
    assert [len(setup["runs"]) for setup in page_data(runs, [])["setups"]] == [1, 1, 1, 1]


def test_a_run_that_lacks_a_benchmark_leaves_a_gap_that_regressions_bridge():
    runs = [make_run(0), make_run(1, cases=["other"]), make_run(2, {"dense: automatic": 1.5})]
    rival = only_setup(runs)["cases"][0]["rivals"][0]
    assert [value is None for value in rival["median"]] == [False, True, False]
    assert [(step["base"], step["run"]) for step in rival["regressions"]] == [(0, 2)]
    assert rival["regressions"][0]["ratio"] == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("length", [4, 40])
def test_a_3_percent_step_is_marked_at_its_commit_on_a_machine_that_drifts_by_10(length):
    runs = [make_run(i, {"dense: automatic": 1.03} if i >= 2 else {}, drift=0.1) for i in range(length)]
    assert marked(runs) == {("automatic", 2)}


@pytest.mark.parametrize("slowdowns", [{"dense: automatic": 1.01}, {"dense: automatic": 0.5}, {"dense: slow peer": 2}])
def test_small_steps_gains_and_peers_are_not_marked(slowdowns):
    assert marked([make_run(0), make_run(1, slowdowns)]) == set()


def test_a_step_that_the_samples_do_not_support_is_not_marked():
    assert marked([make_run(0, noise=0.3), make_run(1, {"dense: automatic": 1.1}, noise=0.3)]) == set()


def test_a_step_within_a_historys_noise_is_marked_only_if_it_lasts():
    def history(slow_runs):
        slowdowns = ({"dense: alone": (1.0, 1.03)[i % 2] * (1.07 if i in slow_runs else 1)} for i in range(40))
        return [make_run(i, slowdown, rivals={"alone": ("ours", 1.0)}) for i, slowdown in enumerate(slowdowns)]

    assert marked(history(range(21, 40))) == {("alone", 21)}
    assert marked(history([21])) == set()


def test_a_study_is_read_against_its_first_row():
    rivals = {"float": ("other", 1.0), "clone": ("other", 1.1)}
    runs = [make_run(i, {"dense: clone": 1.05} if i >= 2 else {}, drift=0.1, rivals=rivals) for i in range(4)]
    assert marked(runs) == {("clone", 2)}


@pytest.mark.parametrize("role", ["ours", "other"])
def test_a_thousand_runs_without_a_peer_judge_only_the_steps_that_stand_out(monkeypatch, role):
    judged = []
    judge = regressions.judge
    monkeypatch.setattr(regressions, "judge", lambda *pair, among: judged.append(pair) or judge(*pair, among=among))
    rivals = {"alone": (role, 1.0)}
    runs = [make_run(i, {"dense: alone": 2} if i >= 700 else {}, drift=0.05, rivals=rivals) for i in range(1000)]
    assert marked(runs) == {("alone", 700)}
    assert len(judged) == 1
