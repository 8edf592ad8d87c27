"""What a piece of code costs, line by line, in numbers that need no clock."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields


@dataclass(frozen=True, kw_only=True)
class Cost:
    operations: int = 0  # dispatched, views aside; a `torch.library` kernel is one
    views: int = 0
    copies: int = 0
    copied_bytes: int = 0
    host_reads: int = 0
    saved_bytes: int = 0  # kept for the backward pass, parameters aside

    def __add__(self, other: "Cost") -> "Cost":
        return self._combine(other, operator.add)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{name}={count}" for name, count in vars(self).items() if count) or "nothing"

    def _combine(self, other: "Cost", how: Callable[[int, int], int]) -> "Cost":
        return Cost(**{f.name: how(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)})


@dataclass(frozen=True)
class Line:
    """A source line. Lines are the same if their text is, so that an edit above one does not make it new."""

    file: str
    function: str
    text: str
    number: int = field(compare=False)

    def __str__(self) -> str:
        place = f"{self.file}:{self.number}" if self.number else self.file
        return f"{place} in {self.function}: {self.text}"


class Budget:
    """The cost of each source line, as `count_budget` found it. False when nothing was spent."""

    def __init__(self, lines: Iterable[tuple[Line, Cost]] = ()) -> None:
        self.lines: dict[Line, Cost] = {line: cost for line, cost in lines if cost}

    @property
    def total(self) -> Cost:
        return sum(self.lines.values(), Cost())

    def excess_over(self, baseline: "Budget") -> "Budget":
        """What each line spends beyond the same line of `baseline`. A saving elsewhere does not offset it."""
        if not isinstance(baseline, Budget):
            raise TypeError(f"baseline must be a Budget from count_budget(), not {type(baseline).__name__}")
        return Budget(
            (line, cost._combine(baseline.lines.get(line, Cost()), lambda ours, theirs: max(ours - theirs, 0)))
            for line, cost in self.lines.items()
        )

    def __bool__(self) -> bool:
        return bool(self.lines)

    def __repr__(self) -> str:
        return "\n".join([f"Budget: {self.total}", *(f"  {line}\n      {cost}" for line, cost in self.lines.items())])
