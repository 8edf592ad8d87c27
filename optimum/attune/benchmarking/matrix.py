"""The result of one run of the test matrix, and the table that several of them make.

The stored form is `{"format": "attune-matrix", "version": 1}` plus the fields of `MatrixRun`.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .results import ResultsError, _encodable, _optional, _table, _text, write_whole

FORMAT = "attune-matrix"
VERSION = 1
PASSED, FAILED, UNSUPPORTED, NOT_RUN = OUTCOMES = "passed", "failed", "unsupported", "not run"
ON_HARDWARE, IN_SIMULATION = "passed on hardware", "passed in simulation"
# These have a column even without a result, so that the table shows what has not run.
DEVICES = ("cpu", "cuda", "hpu")
MAX_ENTRIES = 100_000


class Cell(NamedTuple):
    subject: str  # An operation or a model.
    backend: str
    dtype: str
    feature: str
    outcome: str = NOT_RUN
    reason: str | None = None  # The registry's reasons, joined by "; ", or the failure.


@dataclass(frozen=True)
class MatrixRun:
    device: str  # As given to --device.
    cells: tuple[Cell, ...] = ()
    simulated: bool = False
    mode: str | None = None  # "lazy" or "eager" on a Gaudi.
    hardware: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None
    dirty: bool = False
    time: str | None = None

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.device, self.mode)))


def is_matrix(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == FORMAT


def parse_matrix(document: Any) -> MatrixRun:
    if not is_matrix(document):
        raise ResultsError("not a result of the test matrix")
    if document.get("version") != VERSION:
        raise ResultsError(f"matrix format {document.get('version')!r:.40} is not known; upgrade optimum-attune")
    cells = _optional(document, "cells", list)
    simulated = _optional(document, "simulated", bool)
    if not cells or simulated is None or _text(document, "device") is None:
        raise ResultsError('it needs "device", "simulated" and at least one of "cells"')
    return MatrixRun(
        **{name: _text(document, name) for name in ("device", "mode", "hardware", "commit", "time")},
        cells=tuple(_cell(position, entry) for position, entry in enumerate(cells, 1)),
        simulated=simulated,
        versions={_encodable(name): _encodable(str(value)) for name, value in _table(document, "versions").items()},
        dirty=bool(_optional(document, "dirty", bool)),
    )


def _cell(position: int, entry: object) -> Cell:
    cell = Cell(*(_text(entry, name) for name in Cell._fields)) if isinstance(entry, dict) else None
    if cell is None or None in cell[:4] or cell.outcome not in OUTCOMES:
        raise ResultsError(f"cell {position} needs a subject, backend, dtype, feature, and an outcome of {OUTCOMES}")
    return cell


def stored_matrix(run: MatrixRun) -> dict[str, Any]:
    cells = [{name: value for name, value in cell._asdict().items() if value} for cell in run.cells]
    return {"format": FORMAT, "version": VERSION, **vars(run), "cells": cells}


def save_matrix(run: MatrixRun, path: Path) -> None:
    """One cell a line."""
    header = stored_matrix(run)
    lines = list(map(json.dumps, header.pop("cells")))
    write_whole(path, json.dumps(header)[:-1] + ', "cells": [\n' + ",\n".join(lines) + "\n]}\n")


def matrix_table(runs: list[MatrixRun]) -> dict[str, Any]:
    """A column for each run, and a row for each subject on each backend."""
    absent = [MatrixRun(device) for device in DEVICES if all(run.device != device for run in runs)]
    columns = sorted([*runs, *absent], key=lambda run: (run.simulated, run.name, run.time or ""))
    rows: dict[str, dict[str, dict[int, list[Cell]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for position, run in enumerate(columns):
        for cell in run.cells:
            rows[cell.subject][cell.backend][position].append(cell)
    if len(columns) * sum(map(len, rows.values())) > MAX_ENTRIES:
        raise ResultsError(f"the matrix has more than the limit of {MAX_ENTRIES:,} entries; name a subfolder")
    return {
        "columns": [{"name": run.name, "simulated": run.simulated, "origin": _origin(run)} for run in columns],
        "rows": [
            {
                "subject": subject,
                "backend": backend,
                "entries": [_entry(cells[i], run) for i, run in enumerate(columns)],
            }
            for subject, backends in rows.items()
            for backend, cells in backends.items()
        ],
    }


def _origin(run: MatrixRun) -> str:
    if not run.cells:
        return NOT_RUN
    libraries = [f"{name} {version}" for name, version in sorted(run.versions.items()) if name != "python"]
    commit = run.commit and f"commit {run.commit[:7]}{' with uncommitted changes' * run.dirty}"
    return ", ".join(filter(None, (run.hardware, *libraries, commit)))


def _entry(cells: list[Cell], run: MatrixRun) -> dict[str, Any]:
    counts = Counter(cell.outcome for cell in cells)
    status = next((outcome for outcome in (FAILED, PASSED, NOT_RUN, UNSUPPORTED) if counts[outcome]), NOT_RUN)
    refusals = [(cell.reason or "").split("; ") for cell in cells if cell.outcome == UNSUPPORTED]
    reasons = list(dict.fromkeys(reason for own in refusals for reason in own if reason))
    if status == UNSUPPORTED:  # What rules out every cell, such as the device, makes the other reasons idle.
        reasons = [reason for reason in reasons if all(reason in own for own in refusals)][:1] or reasons
    return {
        "status": (IN_SIMULATION if run.simulated else ON_HARDWARE) if status == PASSED else status,
        "counts": {outcome: counts[outcome] for outcome in OUTCOMES if counts[outcome]},
        "reasons": reasons,
        "cells": [cell[2:] for cell in cells],
    }
