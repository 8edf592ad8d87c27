"""The gate on an unchanged tree and on a planted clone, on any device: `python -m perf.experiment.clone`.

Exits with 0 if the gate passes the first and finds the second slower.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch

from optimum.attune.benchmarking.compare import Comparison
from optimum.attune.benchmarking.meters import best_device
from optimum.attune.benchmarking.verdicts import SLOWER, THRESHOLD
from optimum.attune.commands.compare import announce

from ... import store
from ...gate.measure import Effort, run_gate, watched_benchmarks
from ..planting import CLONE, PACKAGE, throwaway_repository


def _verdicts(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {
            "benchmark": judgement.head.name,
            "metric": judgement.metric,
            "verdict": judgement.verdict,
            **{name: round(getattr(judgement.ratio, name), 4) for name in ("estimate", "low", "high")},
            "pairs": judgement.head.batches,
        }
        for judgement in (*comparison.judgements, *comparison.memory)
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m perf.experiment.clone", description=__doc__)
    add = parser.add_argument
    add("--device", help="where to measure (default: the best device present)")
    add("--only", default="attention decode", metavar="TEXT", help="benchmarks of ops.attention (default: %(default)s)")
    add("--pairs", type=int, choices=range(2, 31), default=6, metavar="N", help="of processes (default: %(default)s)")
    add("--seconds", type=float, default=Effort.seconds, help="of timing in each pair (default: %(default)s)")
    add("--output", type=Path, metavar="FILE.json", help="record the verdicts there")
    args = parser.parse_args()
    device, effort = torch.device(args.device or best_device()), Effort(args.pairs, args.pairs, args.seconds)

    trials, is_right = {}, True
    with throwaway_repository() as repository:
        for name, planted in (("unchanged", ""), ("clone", CLONE)):
            with (repository / PACKAGE / "__init__.py").open("a") as source:
                source.write(planted)
            start = time.monotonic()
            comparison = run_gate(repository, "HEAD", watched_benchmarks(device, [args.only]), device, effort=effort)
            print(f"== {name}")
            code = announce(comparison, markdown=False)
            trials[name] = {"exit": code, "seconds": round(time.monotonic() - start), "verdicts": _verdicts(comparison)}
            is_right &= (comparison.count(SLOWER) > 0 if planted else code == 0) and not comparison.missing
    if args.output:
        header = {"format": "attune-clone-experiment", "version": 1, "time": store.now(), "threshold": THRESHOLD}
        result = {**header, **store.describe_setup(device, 1), "seconds_per_pair": args.seconds, "trials": trials}
        args.output.write_text(json.dumps(result, indent=1) + "\n")
    print(f"The gate was {'right both times' if is_right else 'WRONG'}.")
    return 0 if is_right else 1
