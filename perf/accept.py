"""Make recorded results the baseline of their hardware and library versions: `python -m perf.accept [FILE ...]`."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from optimum.attune.benchmarking.results import ResultsError, Run, load_run, save_run
from optimum.attune.commands import UNUSABLE_INPUT

from . import store


def _recorded_for_head(results: Path) -> list[Path]:
    commit = store.describe_commit(store.REPOSITORY, "HEAD")["commit"][:12]
    if files := sorted(results.glob(f"*/{commit}.json")):
        return files
    raise ResultsError(f"nothing is recorded for a clean {commit}; run python -m perf.record, or name a file")


def _acceptable(file: Path) -> Run:
    run = load_run(file)
    if run.commit is None or run.dirty:
        raise ResultsError(f"{file}: a baseline must come from a commit, with no uncommitted changes")
    return run


def _on_top_of(baseline: Run, run: Run) -> Run:
    """A benchmark that `run` did not measure stays, and says which commit it is from."""
    kept = [replace(row, facts={"commit": baseline.commit, **row.facts}) for row in baseline.benchmarks]
    return store.merged(baseline if baseline.commit == run.commit else replace(baseline, benchmarks=tuple(kept)), run)


def main(arguments: list[str] | None = None, results: Path = store.RESULTS, baselines: Path = store.BASELINES) -> int:
    parser = argparse.ArgumentParser("python -m perf.accept", description="Accept recorded results as the baseline.")
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="default: all that is recorded for HEAD")
    parser.add_argument("--replace", action="store_true", help="drop the baselines that these results do not hold")
    args = parser.parse_args(arguments)
    try:
        runs = [_acceptable(file) for file in args.files or _recorded_for_head(results)]
        to_replace = {run.setup for run in runs if args.replace}
        for run in runs:
            path = baselines / f"{run.setup}.json"
            accepted = _on_top_of(load_run(path), run) if path.exists() and run.setup not in to_replace else run
            to_replace.discard(run.setup)
            save_run(accepted, path)
            kept = len(accepted.benchmarks) - len(run.benchmarks)
            print(f"{path} now holds {len(run.benchmarks)} benchmarks of commit {run.commit!s:.12}, and {kept} others")
    except (ResultsError, store.GitError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return UNUSABLE_INPUT
    return 0


if __name__ == "__main__":
    sys.exit(main())
