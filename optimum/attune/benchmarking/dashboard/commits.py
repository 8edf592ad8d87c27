"""The commits between two runs, where the folder of results lies in their repository."""

import re
import subprocess
from pathlib import Path

MAX_RANGES = 200
Commits = list[dict[str, str]]


class Repository:
    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._ranges: dict[str, Commits | None] = {}

    def between(self, base: str | None, head: str | None) -> Commits | None:
        """Those that `head` has and `base` lacks, the newest first. None if git does not know."""
        span = f"{base}..{head}"
        if self._folder is None or not re.fullmatch(r"[0-9a-f]{7,64}\.\.[0-9a-f]{7,64}", span):
            return None
        if span not in self._ranges and len(self._ranges) < MAX_RANGES:
            self._ranges[span] = self._listed(span)
        return self._ranges.get(span)

    def _listed(self, span: str) -> Commits | None:
        command = ["git", "rev-list", "--no-commit-header", "--format=%H %s", span, "--"]
        try:
            listing = subprocess.run(command, cwd=self._folder, capture_output=True, check=True, timeout=10).stdout
        except (OSError, subprocess.SubprocessError):
            return None
        lines = (line.decode(errors="replace").partition(" ") for line in listing.splitlines())
        return [{"commit": commit, "subject": subject} for commit, _, subject in lines]
