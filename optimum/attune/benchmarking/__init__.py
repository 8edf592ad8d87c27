"""Measuring, comparing, and the dashboard."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .budget import Budget
    from .budget_counter import count_budget

__all__ = ["Budget", "count_budget"]


def __getattr__(name: str) -> Any:
    # On first use, because comparing results and drawing them need no counter.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import budget_counter

    return getattr(budget_counter, name)
