"""What a patch did, what it left alone, and why."""

from dataclasses import asdict, dataclass, replace
from typing import Any

FORMAT_VERSION = 1
_RECURRENT = ("rwkv4", "wkv6", "gsa", "delta")


@dataclass(frozen=True)
class Entry:
    """One decision about one place in a model."""

    patch: str  # docs/api.md lists the names
    path: str  # dotted name of the module or buffer; "" is the model itself
    applied: bool
    detail: str  # what was done, or why not


@dataclass(frozen=True)
class Report:
    """Every decision that `patch` made about a model. Printing it groups repeated layers."""

    model: str  # the model's class name
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, model: str, entries: list[Entry]) -> "Report":
        """A recurrent layer is attention by its name only: where its own patch reports it, that entry is the one."""
        claimed = {entry.path for entry in entries if entry.patch in _RECURRENT}
        return cls(
            model, tuple(it for it in entries if it.patch != "attention" or it.applied or it.path not in claimed)
        )

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""
        return {"version": FORMAT_VERSION, "model": self.model, "entries": [asdict(entry) for entry in self.entries]}

    def __str__(self) -> str:
        groups: dict[Entry, list[str]] = {}
        for entry in self.entries:
            pattern = ".".join("*" if part.isdigit() else part for part in entry.path.split("."))
            if entry.patch == "constant":  # A user has nothing to do about any one of them.
                entry = replace(entry, detail=entry.detail.partition(": ")[2])
                pattern = "buffers"
            groups.setdefault(replace(entry, path=pattern), []).append(entry.path)
        applied = sum(entry.applied for entry in self.entries)
        lines = [f"{self.model}: {applied} patched, {len(self.entries) - applied} left as stock"]
        for entry, paths in groups.items():
            place = f"{entry.path} (x{len(paths)})" if len(paths) > 1 else paths[0] or "the model"
            lines.append(f"  {'patched' if entry.applied else 'stock':<7}  {entry.patch:<9}  {place}: {entry.detail}")
        return "\n".join(lines)

    __repr__ = __str__
