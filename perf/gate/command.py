"""The gate's command line."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

from optimum.attune.benchmarking.meters import best_device
from optimum.attune.benchmarking.results import save_run
from optimum.attune.commands import INTERRUPTED, UNUSABLE_INPUT
from optimum.attune.commands.compare import add_judging_arguments, announce

from ..store import REPOSITORY
from .measure import Effort, run_gate, watched_benchmarks
from .sides import GateError


def main(arguments: list[str] | None = None, repository: Path = REPOSITORY) -> int:
    parser = argparse.ArgumentParser("python -m perf.gate", description="Judge the working tree against a revision.")
    add = parser.add_argument
    add("base", metavar="BASE", help="a git revision")
    add("--only", action="append", default=[], metavar="TEXT", help="benchmarks whose name holds this; may be repeated")
    add("--device", help="where to measure (default: the best device present)")
    add("--threads", type=int, default=1, help="torch's CPU threads (default: 1)")
    add("--max-pairs", type=int, default=Effort.max_pairs, help="pairs of processes to try (default: %(default)s)")
    add("--output", type=Path, metavar="FOLDER", help="also write base.json and head.json there")
    add_judging_arguments(parser)
    args = parser.parse_args(arguments)
    if args.threads < 1 or args.max_pairs < 2:
        parser.error("--threads must be at least 1, and --max-pairs at least 2")
    try:
        device = torch.empty(1, device=args.device or best_device()).device
    except (AssertionError, RuntimeError, ImportError) as error:
        parser.error(f"--device: {error}")

    say = partial(print, file=sys.stderr)
    try:
        if args.output:
            args.output.mkdir(parents=True, exist_ok=True)
        benchmarks = watched_benchmarks(device, args.only)
        options = {"threads": args.threads, "threshold": args.threshold, "effort": Effort(max_pairs=args.max_pairs)}
        comparison = run_gate(repository, args.base, benchmarks, device, say=say, **options)
        code = announce(comparison, args.markdown)
        if args.output:
            save_run(comparison.base, args.output / "base.json")
            save_run(comparison.head, args.output / "head.json")
    except (GateError, OSError) as error:
        say(f"{parser.prog}: error: {error}")
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    if broken := [watched.name for watched in benchmarks if watched.errors.keys() == {"head"}]:
        say(f"{parser.prog}: error: the working tree cannot run what the base can: {'; '.join(broken)}")
        return code or UNUSABLE_INPUT
    return code
