"""Where results are kept, and what they are keyed by: commit, hardware and library versions."""

import contextlib
import importlib.metadata
import platform
import subprocess
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from optimum.attune.benchmarking.meters import meter_for
from optimum.attune.benchmarking.results import Run, load_run, parse_commit, save_run

REPOSITORY = Path(__file__).resolve().parents[1]
RESULTS = REPOSITORY / "perf" / "results"
BASELINES = REPOSITORY / "perf" / "baselines"
COMMIT_FORMAT = "%H %cI %s"


class GitError(Exception):
    """git is missing, or refused."""


def git(repository: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=repository, capture_output=True)
    except OSError as error:
        raise GitError(f"git cannot be run: {error}") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip())
    return done.stdout


def describe_commit(repository: Path, revision: str) -> dict[str, Any]:
    options = ("-1", "--no-show-signature", f"--format={COMMIT_FORMAT}", "--end-of-options")
    return parse_commit(git(repository, "log", *options, f"{revision}^{{commit}}", "--").decode(errors="replace"))


def describe_working_tree(repository: Path) -> dict[str, Any]:
    """Only changes to what is measured make a tree dirty."""
    changes = git(repository, "status", "--porcelain", "--", "optimum", "perf/cases")
    return {**describe_commit(repository, "HEAD"), "dirty": bool(changes)}


def describe_setup(device: torch.device, threads: int) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    on_cpu = device.type == "cpu"
    for library in ("torch", "transformers", *(() if on_cpu else ("triton",))):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    hardware = meter_for(device).hardware()
    return {"device": device.type, "hardware": hardware, "threads": threads if on_cpu else None, "versions": versions}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def merged(older: Run, newer: Run) -> Run:
    """`newer`, with those benchmarks of `older` that it did not measure again."""
    benchmarks = {benchmark.name: benchmark for benchmark in (*older.benchmarks, *newer.benchmarks)}
    return replace(newer, benchmarks=tuple(benchmarks.values()))


def store(run: Run, folder: Path) -> Path:
    """Add a run to what is recorded for its commit and setup, so that suites can be recorded one at a time."""
    assert run.commit is not None
    path = folder / run.setup / f"{run.commit[:12]}{'-dirty' * run.dirty}.json"
    save_run(merged(load_run(path), run) if path.exists() else run, path)
    return path
