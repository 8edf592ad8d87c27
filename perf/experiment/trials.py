"""Runs the gate, at its default settings, on planted slowdowns and on identical code, in random order."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from optimum.attune.benchmarking.verdicts import SLOWER, THRESHOLD

from .. import store
from ..gate.measure import Effort, run_gate, watched_benchmarks
from ..gate.sides import copies
from .planting import SLOWDOWN, commit_everything

SHARE = 0.03
BENCHMARK = "model generate"
CPU = torch.device("cpu")


def _core_ticks() -> tuple[int, int]:
    """The busy and the total time of all cores."""
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks) - ticks[3] - ticks[4], sum(ticks)


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: sorted(range(10**6))"]))
            stack.callback(process.kill)
        yield


def _trial(repository: Path, planted: bool) -> dict[str, Any]:
    start, (busy_before, total_before) = time.monotonic(), _core_ticks()
    (judgement,) = run_gate(repository, "HEAD", watched_benchmarks(CPU, [BENCHMARK]), CPU).judgements
    busy, total = _core_ticks()
    return {
        "planted": planted,
        "verdict": judgement.verdict,
        **{name: round(getattr(judgement.ratio, name), 4) for name in ("estimate", "low", "high")},
        "pairs": judgement.head.batches,
        "base_ms": [round(1e3 * pick(judgement.base.samples)) for pick in (min, max)],
        "seconds": round(time.monotonic() - start),
        "cores_busy": round((busy - busy_before) / (total - total_before), 2),
        "load_average": round(os.getloadavg()[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.experiment", description=f"{__doc__} Linux only.")
    parser.add_argument("--trials", type=int, default=20, help="of each kind (default: 20)")
    parser.add_argument("--busy", type=int, default=0, help="processes to load the machine with (default: 0)")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("result.json"))
    args = parser.parse_args()

    commit = store.describe_commit(store.REPOSITORY, "HEAD")["commit"]
    header = {"format": "attune-gate-experiment", "version": 1, "commit": commit, "time": store.now()}
    header |= {**store.describe_setup(CPU, 1), "cores": os.cpu_count(), "busy_processes": args.busy}
    header |= {"benchmark": BENCHMARK, "slowdown": SHARE, "threshold": THRESHOLD, **asdict(Effort())}
    trials = []
    with copies(store.REPOSITORY, commit) as roots, _busy_processes(args.busy):
        repository = roots["base"]
        commit_everything(repository)
        source = repository / "optimum" / "attune" / "__init__.py"
        original = source.read_text()
        for planted in random.sample([True, False] * args.trials, 2 * args.trials):
            source.write_text(original + SLOWDOWN.format(share=SHARE) * planted)
            trials.append(_trial(repository, planted))
            print(json.dumps(trials[-1]), flush=True)
            lines = ",\n".join(map(json.dumps, trials))
            args.output.write_text(f'{json.dumps(header)[:-1]}, "trials": [\n{lines}\n]}}\n')
    for planted, kind in ((True, f"{SHARE:.0%} slower"), (False, "identical")):
        flagged = sum(trial["verdict"] == SLOWER for trial in trials if trial["planted"] == planted)
        print(f"{kind}: flagged in {flagged} of {args.trials} trials")
