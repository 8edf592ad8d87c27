"""Reads a folder of results into histories."""

import itertools
import os
import re
from collections import defaultdict
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from ..matrix import MatrixRun, is_matrix, parse_matrix
from ..results import ResultsError, Run, load_json, parse_run
from ..validation.file import parts_of

MAX_FILES = 20_000


def read_folder(folder: Path) -> tuple[list[Run], list[MatrixRun], list[str]]:
    """The benchmark and matrix runs under `folder`, and what is wrong with each JSON file that was skipped."""
    if not folder.is_dir():
        raise ResultsError(f"{folder} is not a folder")
    found = (path for path in folder.rglob("*.[jJ][sS][oO][nN]") if path.is_file() or not path.exists())
    paths = sorted(itertools.islice(found, MAX_FILES + 1), key=_in_counting_order)
    if len(paths) > MAX_FILES:
        raise ResultsError(f"{folder} holds more than the limit of {MAX_FILES:,} JSON files")
    read: list[Run | MatrixRun] = []
    skipped = []
    for path in paths:
        name = path.relative_to(
            folder
        ).as_posix()  # The page may be published, so it does not say where the folder was.
        name = name.encode(errors="backslashreplace").decode()
        try:
            read += [replace(run, source=name) if isinstance(run, Run) else run for run in load_json(path, _parse)]
        except ResultsError as error:
            skipped.append(name + str(error).removeprefix(os.fspath(path)))
    return [run for run in read if isinstance(run, Run)], [run for run in read if isinstance(run, MatrixRun)], skipped


def _in_counting_order(path: Path) -> list[str]:
    """run-9 before run-10. Runs that state no time keep this order."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]


def _parse(document: object) -> list[Run | MatrixRun]:
    return [parse_matrix(part) if is_matrix(part) else parse_run(part) for part in parts_of(document)]


def _parse_time(text: str | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat((text or "").replace("Z", "+00:00"))
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def moment_of(run: Run) -> datetime | None:
    """When the run's commit was made, or failing that the run itself."""
    return _parse_time(run.commit_time) or _parse_time(run.time)


def _place(run: Run) -> tuple[float, bool, float]:
    committed, measured = (moment.timestamp() if moment else 0 for moment in (moment_of(run), _parse_time(run.time)))
    return committed, run.dirty, measured


def libraries_of(run: Run) -> str:
    """Not this package's own version: an upgrade of it is a change to be judged, and starts no new history."""
    versions = sorted(item for item in run.versions.items() if item[0] not in ("python", "optimum", "optimum-attune"))
    return ", ".join(f"{name} {version}" for name, version in versions)


def histories(runs: list[Run]) -> list[list[Run]]:
    """One list for each machine and set of library versions, oldest run first. A copy of a run counts once."""
    by_setup = defaultdict(list)
    for run in sorted(runs, key=_place):
        by_setup[run.machine, libraries_of(run)].append(run)
    found = [[run for run, _ in itertools.groupby(history)] for history in by_setup.values()]
    # Accelerators lead, as they give no thread count; then the most recently measured.
    found.sort(key=lambda history: (history[-1].threads is None, _place(history[-1])), reverse=True)
    kinds = [list(kind) for _, kind in itertools.groupby(found, key=lambda history: history[-1].threads is None)]
    # The latest of each kind goes first, so that the first screen shows both.
    return [kind[0] for kind in kinds] + [history for kind in kinds for history in kind[1:]]
