"""Rewrites the table in docs/backends.md from the recorded results: `python -m tests.matrix.table`."""

import re
import sys
from pathlib import Path

from optimum.attune.benchmarking.matrix import IN_SIMULATION, ON_HARDWARE, PASSED, matrix_table, parse_matrix
from optimum.attune.benchmarking.results import ResultsError, load_json

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "perf" / "results" / "matrix", ROOT / "docs" / "backends.md"
MARK = "<!-- What follows is written by `make matrix-table`. -->\n"
_WORDS = {ON_HARDWARE: "**hardware**", IN_SIMULATION: "simulation"}


def _text(words):
    """A file's words must not become markup."""
    inline = re.sub(r"([\\`*\[\]<>|&~$]|\b_|_\b)", r"\\\1", " ".join(words.split()))
    return re.sub(r"^(\d*)([-+#.)])", r"\1\\\2", inline)  # At the start of a note, these open a block.


def _entry(entry, notes):
    share, total = entry["counts"].get(PASSED if entry["status"] in _WORDS else entry["status"], 0), len(entry["cells"])
    numbers = sorted(notes.setdefault(reason, len(notes) + 1) for reason in entry["reasons"])
    words = [_WORDS.get(entry["status"], entry["status"]), f"{share}/{total}" * (share < total)]
    return " ".join(filter(None, [*words, numbers and f"<sup>{','.join(map(str, numbers))}</sup>"]))


def markdown(runs):
    table, notes = matrix_table(runs), {}
    rows = [
        ["", "Backend", *(_text(column["name"]) for column in table["columns"])],
        ["---"] * (len(table["columns"]) + 2),
    ]
    for row in table["rows"]:
        rows.append([_text(row["subject"]), _text(row["backend"]), *(_entry(it, notes) for it in row["entries"])])
    parts = (
        [f"| {' | '.join(row)} |" for row in rows],
        [f"{number}. {_text(reason)}" for reason, number in notes.items()],
        [f"- **{_text(column['name'])}**: {_text(column['origin'])}" for column in table["columns"]],
    )
    return "".join("\n" + "\n".join(lines) + "\n" for lines in parts if lines)


def current_page():
    runs = [load_json(path, parse_matrix) for path in sorted(RESULTS.glob("*.json"))]
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + markdown(runs)


if __name__ == "__main__":
    try:
        PAGE.write_text(current_page(), encoding="utf-8", newline="\n")
    except ResultsError as error:
        sys.exit(f"error: {error}")
