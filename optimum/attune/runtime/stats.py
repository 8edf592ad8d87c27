"""Counts, for each fast path, the calls that took it, and those that did not by reason."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._pickles import reduced, stored_as

FORMAT_VERSION = 1
SWITCHES = {
    "padding": "skip_padding",
    "layers": "fuse_layers",
    "loss": "fuse_loss",
    "decoding": "graph_decoding",
    "sampling": "fast_sampling",
    "graphs": "graph_layers",
}
PATHS = ("attention", "documents", "prefixes", "experts", "delta", *SWITCHES)
_PATIENCE = 3  # model calls that pass a requested path by before the user is told


@stored_as("counters")
class Counters:
    """Shared by the modules of one model. A copy of the model counts from zero."""

    def __init__(self, awaited: Iterable[str] = ()) -> None:
        self.counts: Counter[tuple[str, str | None]] = Counter()
        self.awaited = dict.fromkeys(awaited, 0)  # the paths that were asked for by name, and have not run yet

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(Counters, tuple(self.awaited))

    def took(self, path: str, times: int = 1) -> None:
        self.counts[path, None] += times
        if self.awaited:
            self.awaited.pop(path, None)

    def skipped(self, path: str, reason: str) -> None:
        """The call had no use for the path, as a batch without padding has none for skipping it."""
        self.counts[path, reason] += 1

    def missed(self, path: str, reason: str) -> None:
        """The call could have used the path."""
        self.counts[path, reason] += 1
        if (misses := self.awaited.get(path)) is not None:
            self.awaited[path] = misses + 1
            if misses + 1 >= _PATIENCE and self.awaited.pop(path, 0):
                warn_of_no_effect(path, reason)


def warn_of_no_effect(path: str, reason: str) -> None:
    warnings.warn(f"{SWITCHES[path]}=True has no effect on this model: {reason}", stacklevel=2)


@dataclass(frozen=True)
class PathStats:
    taken: int
    not_taken: dict[str, int]  # by reason, the most frequent first


@dataclass(frozen=True)
class Stats:
    """What a model's calls really did. `attention`, `experts`, `delta` and `layers` count layers, `decoding` tokens."""

    model: str  # the model's class name
    paths: dict[str, PathStats]

    @classmethod
    def of(cls, model: str, counters: Iterable[Counters]) -> "Stats":
        total = sum((it.counts for it in counters), Counter[tuple[str, str | None]]())
        reasons = [(path, reason, count) for (path, reason), count in total.most_common() if reason is not None]
        paths = {
            path: PathStats(total[path, None], {reason: count for it, reason, count in reasons if it == path})
            for path in dict.fromkeys([*PATHS, *(path for path, _ in total)])  # The others are some devices' own.
        }
        return cls(model, paths)

    def to_dict(self) -> dict[str, Any]:
        """The counts as plain data, ready for JSON."""
        paths = {path: {"taken": it.taken, "not_taken": dict(it.not_taken)} for path, it in self.paths.items()}
        return {"version": FORMAT_VERSION, "model": self.model, "paths": paths}

    def __str__(self) -> str:
        lines = [f"{self.model}:"]
        for path, it in self.paths.items():
            calls = it.taken + sum(it.not_taken.values())
            lines.append(f"  {path:<9}  " + (f"taken {it.taken} of {calls} times" if calls else "not reached"))
            lines += (f"  {'':<9}    {count} not: {reason}" for reason, count in it.not_taken.items())
        return "\n".join(lines)

    __repr__ = __str__
