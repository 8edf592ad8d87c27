"""The benchmark suites at toy sizes: their checks, their bookkeeping and their stored results."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from optimum import attune
from optimum.attune.benchmarking.results import Benchmark, Run, load_run
from perf import accept, store
from perf.cases import (
    attention,
    cases_for,
    decode,
    models,
    peers,
    recurrence_problem,
    recurrence_steps,
    recurrences,
    scale,
)
from perf.cases.base import Case, Disagreement, Rival, ragged_lengths
from perf.cases.problem import Problem, Shape
from perf.race import race
from perf.summary import summary_lines

CPU = torch.device("cpu")
TOY = Shape(3, 160, 4, 2, 16, torch.float32)
TOY_MODEL = models.Size(1, 32, 4, 64, torch.float32, batch=4, length=16, prompt=4)


def run_once(rivals, **options):
    timing = {"min_rounds": 1, "max_rounds": 1, "sample_seconds": 1e-9, "memory": False}
    return race(Case("toy", "case", None, rivals, timing=timing), CPU, **options)


def test_ragged_batches_are_44_percent_padding():
    assert ragged_lengths(4, 4096) == [512, 1707, 2901, 4096]
    assert 1 - sum(ragged_lengths(16, 1024)) / (16 * 1024) == pytest.approx(0.4375)


@pytest.mark.parametrize("kind", attention.CPU_ROWS)
def test_every_attention_rival_agrees(kind):
    shape, ways = attention.CPU_ROWS[kind]
    outcome = run_once(partial(attention.rivals, replace(shape, length=160), ways, True))
    assert outcome.failed == {}
    assert {row.rival for row in outcome.benchmarks} >= {"automatic", *ways}


@pytest.mark.parametrize(
    "rivals",
    [
        partial(attention.rivals, replace(TOY, layout="packed"), {}, True),
        partial(decode.rivals, 64, torch.float32, False),
        *(partial(build, TOY_MODEL) for build in (models.reward_pair, models.causal_lm, models.generate)),
    ],
    ids=["packed", "decode", "reward pair", "causal lm", "generate"],
)
def test_other_cases_agree(rivals):
    outcome = run_once(rivals)
    assert outcome.failed == {}
    assert "ours" in {row.role for row in outcome.benchmarks}


def toy_recurrence(shape):
    return replace(shape, batch=2, length=37, width=(2, 8)[-len(shape.width) :])


@pytest.fixture
def _short_tail(monkeypatch):
    monkeypatch.setattr(recurrence_problem, "TAIL", 9)


@pytest.mark.usefixtures("_short_tail")
@pytest.mark.parametrize("shape", recurrences.CPU_ROWS, ids=lambda shape: shape.operation)
def test_every_recurrence_rival_agrees(shape):
    toy = toy_recurrence(shape)
    outcome = run_once(partial(recurrences.rivals, toy, recurrences.CPU_ROWS[shape], True))
    assert outcome.failed == {}
    assert [row.role for row in outcome.benchmarks] == ["ours", "ours", "peer"]
    for row in outcome.benchmarks:
        assert row.facts.pop("saved_over_inputs") >= 1
        assert len(row.facts) == 1 + len(recurrence_problem.INPUT_NAMES[shape.operation])
        assert max(row.facts.values()) < 1e-4
    for rivals in (
        partial(recurrences.ten_times_the_length, replace(toy, length=10, hard_gates=True)),
        partial(recurrence_steps.rivals, replace(toy, length=1), False),
    ):
        outcome = run_once(rivals)
        assert (outcome.failed, outcome.skipped) == ({}, {})


@pytest.mark.usefixtures("_short_tail")
@pytest.mark.parametrize("shape", recurrences.CPU_ROWS, ids=lambda shape: shape.operation)
def test_a_wrong_gradient_of_any_recurrence_input_is_caught(shape):
    problem = recurrence_problem.Problem(toy_recurrence(shape), CPU)
    for wrong in problem.inputs:
        recur = recurrences.automatic(shape.operation, problem.inputs)
        with wrong.register_hook(lambda gradient: gradient * 1.01), pytest.raises(Disagreement):
            problem.verify(recur, problem.step(recur, True)())


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_flex_mask_holds_the_real_pairs_and_no_others(layout):
    problem = Problem(replace(TOY, layout=layout), CPU)
    rows, tokens = problem.q.shape[:2]
    mask = create_mask(peers.flex_rule(problem), rows, 1, tokens, tokens, device="cpu")
    q, k, v = (x.transpose(1, 2) for x in problem.leaves)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    assert problem.verify((out.transpose(1, 2),))["error"] < 1e-5
    assert mask.sum() == sum(length * (length + 1) // 2 for length in problem.lengths)


@pytest.mark.parametrize("feature", [{"layout": "packed"}, {"window": 8}, {"dropout": 0.1}, {"learned_bias": True}])
def test_a_rival_that_skips_work_is_caught(feature):
    problem = Problem(replace(TOY, **feature), CPU)
    with pytest.raises(Disagreement):
        problem.verify((attune.ops.attention(problem.q, problem.k, problem.v, causal=problem.causal),))


def test_wrong_and_declining_rivals_cost_the_others_nothing():
    problem = Problem(TOY, CPU)
    right = problem.step(peers.sdpa(problem), True)
    calls = {
        "wrong gradient": lambda: (*right()[:3], right()[3] * 1.01),
        "declines": problem.step(attention.ours("sdpa", problem), True),
        "right": right,
    }
    outcome = run_once(lambda _: {name: Rival("peer", partial(calls.get, name), problem.verify) for name in calls})
    assert [row.rival for row in outcome.benchmarks] == ["right"]
    assert (list(outcome.failed), list(outcome.skipped)) == (["wrong gradient"], ["declines"])
    assert "FAILED: perf.cases.base.Disagreement" in list(summary_lines({"toy": outcome}))[-1]


@pytest.mark.parametrize("ways", [scale.SCALES, scale.MASKS], ids=["scale", "mask"])
def test_only_plain_buffers_die_in_the_study(monkeypatch, ways):
    monkeypatch.setattr(scale, "LAYERS", 2)
    outcome = run_once(partial(scale.rivals, ways))
    assert outcome.failed == {}
    dead = {row.rival for row in outcome.benchmarks if not row.facts["survives_rewrite"]}
    assert dead == {"buffer", "buffer again"} & set(ways)
    assert {row.rival for row in outcome.benchmarks if not row.facts["survives_ddp"]} in (dead, set())


def test_record_writes_both_forms_alike(tmp_path):
    options = ["--device=cpu", "-k=tiny and forward"]
    options += [f"--store={tmp_path}", f"--benchmark-json={tmp_path / 'plain.json'}"]
    options += ["--commit=0123456789abcdef 2026-01-02T03:04:05+00:00 Do a thing", "--dirty", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "perf.record", *options]
    done = subprocess.run(command, cwd=store.REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "x stock" in done.stdout
    plain = load_run(tmp_path / "plain.json")
    stored = load_run(tmp_path / plain.setup / "0123456789ab-dirty.json")
    assert replace(plain, benchmarks=(), time=None) == replace(stored, benchmarks=(), time=None)
    assert (stored.subject, stored.dirty, stored.threads) == ("Do a thing", True, 1)
    assert [(row.rival, row.role) for row in plain.benchmarks] == [("stock", "peer"), ("patched", "ours")]
    for exact, rounded in zip(plain.benchmarks, stored.benchmarks, strict=True):
        assert (exact.name, exact.peak_memory) == (rounded.name, rounded.peak_memory)
        assert exact.samples == pytest.approx(rounded.samples, rel=1e-4)


def recorded(folder, dirty=False, commit="c" * 40, **seconds):
    rows = [Benchmark.from_samples([time], name=name, case=name, rival=name) for name, time in seconds.items()]
    return store.store(Run(tuple(rows), commit=commit, dirty=dirty, hardware="Some CPU"), folder)


def test_suites_recorded_apart_share_a_file(tmp_path):
    assert recorded(tmp_path, a=1, b=2) == (path := recorded(tmp_path, b=3, c=4))
    assert {row.name: row.median for row in load_run(path).benchmarks} == {"a": 1, "b": 3, "c": 4}


def test_only_clean_results_are_accepted(tmp_path, capsys):
    clean, dirty, baselines = recorded(tmp_path, a=1), recorded(tmp_path, dirty=True, a=2), tmp_path / "baselines"
    assert accept.main([str(clean), str(dirty)], tmp_path, baselines) == 2
    assert "uncommitted" in capsys.readouterr().err
    assert not baselines.exists()
    assert accept.main([str(clean)], tmp_path, baselines) == 0
    assert load_run(baselines / "some-cpu.json") == load_run(clean)


def test_accepting_a_partial_run_keeps_the_other_baselines(tmp_path):
    def accepted(commit, *options, **seconds):
        path = recorded(tmp_path, commit=commit, **seconds)
        assert accept.main([str(path), *options], tmp_path, tmp_path / "baselines") == 0
        baseline = load_run(tmp_path / "baselines" / "some-cpu.json")
        return {row.name: (row.median, row.facts.get("commit", baseline.commit)) for row in baseline.benchmarks}

    accepted("aaaaaaa", a=1, b=2, c=3)
    accepted("bbbbbbb", b=4)
    assert accepted("ccccccc", c=5) == {"a": (1, "aaaaaaa"), "b": (4, "bbbbbbb"), "c": (5, "ccccccc")}
    assert accepted("ddddddd", "--replace", b=6) == {"b": (6, "ddddddd")}


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_whole_models_get_enough_rounds_to_be_judged(device_type):
    cases = [case for case in cases_for(torch.device(device_type)).values() if case.suite == "model"]
    assert min(case.timing["min_rounds"] for case in cases) >= 12
