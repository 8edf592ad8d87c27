"""What a patch did, what it left alone, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One decision about one place in a model."""

    patch: str  # "attention" or "constant"
    path: str  # dotted name of the module or buffer; "" is the model itself
    applied: bool
    detail: str  # what was done, or why not
