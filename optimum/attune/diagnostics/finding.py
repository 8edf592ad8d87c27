"""One cause of a failing or spoiled backward pass."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Where a fault is, why it happens, and what mends it. docs/debugging.md describes the fields."""

    kind: str
    path: str  # dotted name of the module; "" is the model itself
    module_class: str
    subject: str  # the buffer, weight or operation
    file: str | None
    line: int | None
    code: str  # the text of that line, where its source can be read
    cause: str
    remedy: str
    patch_repairs: bool = False
    also_in: tuple[str, ...] = ()  # the other modules with this same fault
    probes: tuple[str, ...] = ()  # the trials that showed it

    def to_dict(self) -> dict[str, Any]:
        """The finding as plain data, ready for JSON."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def __str__(self) -> str:
        others = f" and {len(self.also_in)} more" if self.also_in else ""
        rows = {
            "at": "" if self.file is None else f"{self.file}:{self.line}",
            "code": self.code,
            "cause": self.cause,
            "seen": "; ".join(self.probes),
            "fix": self.remedy,
        }
        lines = [f"{self.kind}: {self.subject} in {self.path or 'the model'} ({self.module_class}){others}"]
        lines += [f"  {name:<5}  {text}" for name, text in rows.items() if text]
        return "\n".join(map(printable, lines))

    __repr__ = __str__


def printable(text: str) -> str:
    """Names come from other people's files, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
