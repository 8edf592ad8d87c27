"""Made-up benchmark histories."""

import random
from datetime import datetime, timedelta, timezone

from optimum.attune.benchmarking.matrix import Cell, MatrixRun
from optimum.attune.benchmarking.results import Benchmark, Run, save_run

START = datetime(2026, 1, 1, tzinfo=timezone.utc)
RIVALS = {"automatic": ("ours", 1.0), "portable": ("ours", 3.0), "fast peer": ("peer", 2.0), "slow peer": ("peer", 5.0)}


def commit_of(position):
    return f"{random.Random(position).getrandbits(160):040x}"


def make_run(position, slowdowns=None, *, cases=("dense",), drift=0.0, noise=0.004, rivals=RIVALS, **fields):
    """Rival times in milliseconds. `slowdowns` multiplies them by benchmark name; `drift` slows the whole machine."""
    rng = random.Random(f"{position} {fields.get('hardware')}")
    benchmarks = []
    for case in cases:
        machine = rng.lognormvariate(0, drift)
        for rival, (role, milliseconds) in rivals.items():
            name = f"{case}: {rival}"
            seconds = milliseconds / 1e3 * machine * (slowdowns or {}).get(name, 1.0)
            samples = [seconds * rng.lognormvariate(0, noise) for _ in range(24)]
            facts = {"role": role, "peak_memory": int(milliseconds * 2**20), "interleaving": f"{position} {case}"}
            benchmarks.append(Benchmark.from_samples(samples, name=name, case=case, rival=rival, **facts))
    usual = {
        "commit": commit_of(position),
        "commit_time": (START + timedelta(hours=position)).isoformat(),
        "subject": f"Change number {position}",
        "hardware": "Test GPU",
        "versions": {"torch": "2.11"},
    }
    return Run(tuple(benchmarks), **{**usual, **fields})


def save(runs, folder):
    for run in runs:
        save_run(run, folder / run.setup / f"{run.commit[:12]}.json")
    return folder


def _cells(*rows):
    return tuple(Cell("attention", backend, "float32", *rest) for backend, *rest in rows)


MATRIX_RUNS = [
    MatrixRun(
        "cpu",
        _cells(
            ("portable", "causal", "passed"),
            ("hpu", "causal", "unsupported", "needs hpu tensors"),
            ("hpu", "cap", "unsupported", "no soft cap; needs hpu tensors"),
        ),
    ),
    MatrixRun(
        "hpu-sim",
        _cells(
            ("portable", "causal", "passed"),
            ("portable", "cap", "failed", "out: 1e-2 > 1e-4"),
            ("hpu", "causal", "passed"),
            ("hpu", "cap", "unsupported", "no soft cap"),
        ),
        simulated=True,
        mode="lazy",
        versions={"torch": "2.13"},
    ),
]

CASES = ("dense", "padded")
RUNS = [
    *(make_run(i, {"padded: automatic": 4} if i >= 3 else {}, cases=CASES, noise=0.0) for i in range(6)),
    make_run(0, noise=0.0, hardware="Test CPU", threads=1),
]
