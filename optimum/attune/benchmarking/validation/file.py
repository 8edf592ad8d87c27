"""The stored form: `{"format": "attune-validation", "version": 1, "parts": [...]}`.

Each part is a result of the test matrix or of `bench`, in its own form.
"""

import json
from pathlib import Path
from typing import Any

from ..results import ResultsError, write_whole

FORMAT = "attune-validation"
VERSION = 1
MAX_PARTS = 16


def save_validation(parts: list[dict[str, Any]], path: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, "parts": parts}
    write_whole(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def parts_of(document: Any) -> list[Any]:
    """Those of a validation. Any other document is its own only part."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return [document]
    if document.get("version") != VERSION:
        raise ResultsError(f"validation format {document.get('version')!r:.40} is not known; upgrade optimum-attune")
    parts = document.get("parts")
    if not isinstance(parts, list) or not 0 < len(parts) <= MAX_PARTS:
        raise ResultsError(f'a validation needs a list of 1 to {MAX_PARTS} "parts"')
    return parts
