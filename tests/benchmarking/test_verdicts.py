"""Our change, told apart from the peer's and the machine's."""

from dataclasses import replace

import pytest

from optimum.attune.benchmarking.compare import compare_runs
from optimum.attune.benchmarking.compare_report import as_markdown, as_text
from optimum.attune.benchmarking.dashboard.history import History
from optimum.attune.benchmarking.results import Benchmark
from optimum.attune.benchmarking.verdicts import FASTER, NOISY, SLOWER, UNCHANGED, judge
from tests.benchmarking.dashboard.synthetic import make_run

CASES = [f"case {number}" for number in range(8)]
SIDES = {"ours": ("ours", 1.0), "peer": ("peer", 2.0)}
NAME, MIB = "case 0: ours", 2**20


def run(position, ours=1.0, peer=1.0, others=1.0, cases=CASES, **fields):
    slowdowns = {f"{case}: {side}": others for case in cases[1:] for side in SIDES}
    return make_run(position, {**slowdowns, NAME: ours, "case 0: peer": peer}, cases=cases, rivals=SIDES, **fields)


def edited(run, change):
    return replace(run, benchmarks=tuple(change(it) if it.name == NAME else it for it in run.benchmarks))


def judged(base, head, metric="time"):
    """What `compare` says, which must be what the dashboard says."""
    comparison = compare_runs(base, head)
    found = [it for it in (*comparison.judgements, *comparison.memory) if (it.head.name, it.metric) == (NAME, metric)]
    steps = History([base, head]).verdicts[NAME].latest
    assert found == [step.judgement for step in steps if step.judgement.metric == metric]
    return found[0] if found else None


@pytest.mark.parametrize(
    ("ours", "peer", "others", "verdict", "cause"),
    [
        (1.0, 1.0, 1.0, UNCHANGED, None),
        (1.1, 1.0, 1.0, SLOWER, None),
        (0.8, 1.0, 1.0, FASTER, None),
        (1.1, 0.5, 1.0, SLOWER, None),
        (1.0, 0.5, 1.0, UNCHANGED, "peer"),
        (1.0, 2.0, 1.0, UNCHANGED, "peer"),
        (1.4, 1.4, 1.4, UNCHANGED, "machine"),
        (0.7, 0.7, 0.7, UNCHANGED, "machine"),
        (2.0, 1.4, 1.4, SLOWER, None),
        (0.9, 0.7, 0.7, NOISY, "machine"),
        (1.0, 0.7, 0.7, NOISY, "machine"),
    ],
)
def test_who_changed(ours, peer, others, verdict, cause):
    judgement = judged(run(0), run(1, ours, peer, others))
    assert (judgement.verdict, judgement.cause) == (verdict, cause)
    assert judgement.ratio.estimate == pytest.approx(ours, rel=0.01)


def test_a_lone_faster_peer_may_be_a_faster_machine_that_hides_a_slowdown():
    judgement = judged(run(0, cases=CASES[:1]), run(1, peer=0.7, cases=CASES[:1]))
    assert (judgement.verdict, judgement.remark) == (NOISY, "the peer changed: peer 0.70x")


def test_a_large_fall_without_evidence_is_not_unchanged():
    base, head = (make_run(i, {NAME: 0.75**i}, cases=CASES[:1], rivals={"ours": ("ours", 1.0)}) for i in range(2))
    judgement = judge(base.benchmarks[0], head.benchmarks[0], sigma=0.16)
    assert (judgement.verdict, judgement.remark) == (NOISY, "times move by up to 37% between these runs")


def test_without_a_peer_the_rest_of_the_run_shows_the_machine():
    def alone(run):
        return replace(run, benchmarks=tuple(it for it in run.benchmarks if it.name != "case 0: peer"))

    assert judged(alone(run(0)), alone(run(1, 1.4, others=1.4))).cause == "machine"
    assert judged(alone(run(0)), alone(run(1, 1.4))).verdict == SLOWER


@pytest.mark.parametrize(
    ("factor", "peer", "cases", "verdict"),
    [(2, 1, 8, SLOWER), (1, 1, 8, NOISY), (1.1, 1, 8, NOISY), (2, 1.9, 8, NOISY), (2, 1, 1, NOISY)],
)
def test_a_single_round_is_slower_only_if_it_outran_every_reference(factor, peer, cases, verdict):
    def once(it):
        return Benchmark.from_samples([it.median], name=it.name, case=it.case, rival=it.rival, role=it.role)

    base, head = run(0, cases=CASES[:cases]), run(1, factor, peer, cases=CASES[:cases])
    assert judged(edited(base, once), edited(head, once)).verdict == verdict


@pytest.mark.parametrize(
    ("threads", "before", "after", "verdict"),
    [
        (None, 100 * MIB, 103 * MIB, SLOWER),
        (None, 100 * MIB, 101 * MIB, UNCHANGED),
        (None, 100 * MIB, 50 * MIB, FASTER),
        (None, 512, 1024, UNCHANGED),
        (None, 0, MIB, None),
        (None, None, MIB, None),
        (1, 100 * MIB, 103 * MIB, UNCHANGED),
        (1, 100 * MIB, 120 * MIB, NOISY),
        (1, 100 * MIB, 130 * MIB, SLOWER),
    ],
)
def test_memory_is_exact_on_an_accelerator_and_noisy_on_a_cpu(threads, before, after, verdict):
    base = edited(run(0, threads=threads), lambda it: replace(it, peak_memory=before))
    head = edited(run(1, threads=threads), lambda it: replace(it, peak_memory=after))
    judgement = judged(base, head, "memory")
    assert (judgement and judgement.verdict) == verdict
    comparison = compare_runs(base, head)
    assert comparison.regressed == (verdict == SLOWER)
    for report in (as_text, as_markdown):
        assert ("1 with more memory" in report(comparison)) == (verdict == SLOWER)
