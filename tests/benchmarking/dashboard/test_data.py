from dataclasses import replace

import pytest

from optimum.attune.benchmarking.dashboard.data import page_data

from .synthetic import make_run


def only_setup(runs):
    (setup,) = page_data(runs, [])["setups"]
    return setup


def regressions(runs):
    return page_data(runs, [])["summary"]["regressions"]


def marked(runs):
    return {(entry["benchmark"].partition(": ")[2], entry["position"]) for entry in regressions(runs)}


def test_the_ratio_is_to_the_fastest_peer():
    (case,) = only_setup([make_run(0, noise=0)])["cases"]
    assert case["rivals"][case["best_peers"][0]]["name"] == "fast peer"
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
    (step,) = regressions(runs)
    assert (step["previous_commit"], step["commit"]) == (runs[0].commit, runs[2].commit)
    assert step["ratio"] == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("length", [3, 40])
def test_a_3_percent_step_is_marked_at_its_commit(length):
    runs = [make_run(i, {"dense: automatic": 1.03} if i >= 2 else {}) for i in range(length)]
    assert marked(runs) == {("automatic", 2)}


def test_on_a_machine_that_drifts_by_10_percent_a_step_of_3_is_marked_once_our_own_time_shows_it():
    runs = [make_run(i, {"dense: automatic": 1.03} if i >= 2 else {}, drift=0.1) for i in range(40)]
    (step,) = regressions(runs)
    assert step["previous_position"] < 2 <= step["position"]
    assert (step["benchmark"], step["ratio"] > 1.02) == ("dense: automatic", True)


@pytest.mark.parametrize("drift", [0.02, 0.1])
def test_a_machine_that_drifts_raises_no_alarm(drift):
    assert regressions([make_run(i, cases="abc", drift=drift) for i in range(40)]) == []


@pytest.mark.parametrize(("step", "length"), [(1.015, 3), (1.002, 30)])
def test_a_creep_of_small_steps_is_marked_with_its_whole_range(step, length):
    (found,) = regressions([make_run(i, {"dense: automatic": step**i}) for i in range(length)])
    assert (found["previous_position"], found["position"]) == (0, length - 1)


def test_a_regression_that_was_made_good_comes_last():
    slowdowns = [{}, {"dense: automatic": 3}, {"dense: portable": 1.5}]
    found = regressions([make_run(i, slowdown) for i, slowdown in enumerate(slowdowns)])
    assert [(it["benchmark"], it["recovered"]) for it in found] == [
        ("dense: portable", False),
        ("dense: automatic", True),
    ]


def test_a_second_run_of_one_commit_is_no_regression_unless_the_tree_had_changes():
    first, second = make_run(0), make_run(1, {"dense: automatic": 1.5}, commit=make_run(0).commit)
    summary = page_data([first, second], [])["summary"]
    assert (summary["regressions"], [it["cause"] for it in summary["too_noisy"]]) == ([], ["machine"])
    assert marked([first, replace(second, dirty=True)]) == {("automatic", 1)}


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
    slowdowns = [{}, {"dense: float": 1.3, "dense: clone": 1.3}, {"dense: float": 1.3, "dense: clone": 1.3 * 1.05}]
    runs = [make_run(i, slowdown, rivals=rivals) for i, slowdown in enumerate(slowdowns)]
    assert marked(runs) == {("float", 1), ("clone", 2)}


@pytest.mark.parametrize("role", ["ours", "other"])
def test_of_a_thousand_runs_without_a_peer_only_the_step_that_stands_out_is_marked(role):
    rivals = {"alone": (role, 1.0)}
    runs = [make_run(i, {"dense: alone": 2} if i >= 700 else {}, drift=0.05, rivals=rivals) for i in range(1000)]
    assert marked(runs) == {("alone", 700)}
