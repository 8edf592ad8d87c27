"""Finds out what one of transformers' mask functions means, by calling it on symbols instead of indices.

Reading the function's closure would be shorter, but torch.compile cannot trace that.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function


class _NotUnderstoodError(Exception):
    pass


def _refuse(symbol: Any, /, *others: object) -> Any:
    raise _NotUnderstoodError


class _Symbol:
    """Refuses every operation that a subclass does not give a meaning."""

    _refuse: Any = _refuse  # untyped, so that each override may have its own signature
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = __abs__ = __neg__ = __invert__ = _refuse
    __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = __and__ = __or__ = __getitem__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rfloordiv__ = __rand__ = __ror__ = new_zeros = _refuse


class Rule(_Symbol):
    """The keys that a query sees: those that meet every condition present."""

    device = None

    def __init__(
        self,
        causal: bool = False,
        behind: int | None = None,
        around: int | None = None,
        documents: Tensor | None = None,
        renumbered: bool = False,
    ) -> None:
        self.causal = causal
        self.behind = behind  # the key is less than this far behind the query
        self.around = around  # the key is less than this far away, on either side
        self.documents = documents  # [B, T]; both are in the same document
        self.renumbered = renumbered  # distances were taken between position ids, not indices

    def to(self, device: object) -> "Rule":
        return self

    def __and__(self, other: object) -> "Rule":
        if not isinstance(other, Rule):
            raise _NotUnderstoodError
        return Rule(
            self.causal or other.causal,
            _only(self.behind, other.behind),
            _only(self.around, other.around),
            _only(self.documents, other.documents),
            self.renumbered or other.renumbered,
        )

    def window(self) -> int | None:
        return self.around if self.behind is None else self.behind


def _only(first: Any, second: Any) -> Any:
    if first is not None and second is not None:
        raise _NotUnderstoodError
    return second if first is None else first


class _Index(_Symbol):
    """`table[batch, index] - shift`, or without a table `index - shift`, for the index of a query or of a key."""

    def __init__(self, role: str, table: Tensor | None = None, shift: int = 0) -> None:
        self.role = role
        self.table = table
        self.shift = shift

    def _pairs_with(self, other: object, roles: tuple[str, str]) -> bool:
        return (
            isinstance(other, _Index) and (self.role, other.role) == roles and self.table is other.table
        ) and self.shift == 0

    def new_ones(self, *size: object, **options: object) -> Rule:
        return Rule()

    def __ge__(self, other: Any) -> Rule:
        if isinstance(other, int) and other == 0 and self.shift == 0:
            return Rule(renumbered=self.table is not None)
        raise _NotUnderstoodError

    def __le__(self, other: Any) -> Rule:
        if self._pairs_with(other, ("key", "query")) and other.shift == 0:
            return Rule(causal=True, renumbered=self.table is not None)
        if self.role == "distance" and isinstance(other, int) and other >= 0 and self.shift == 0:
            return Rule(around=other + 1, renumbered=self.table is not None)
        raise _NotUnderstoodError

    def __gt__(self, other: Any) -> Rule:
        if self._pairs_with(other, ("key", "query")) and other.shift > 0:
            return Rule(behind=other.shift, renumbered=self.table is not None)
        raise _NotUnderstoodError

    def __eq__(self, other: Any) -> Rule:  # type: ignore[override]
        if self._pairs_with(other, ("query", "key")) and other.shift == 0 and self.table is not None:
            return Rule(documents=self.table)
        raise _NotUnderstoodError

    def __sub__(self, other: Any) -> "_Index":
        if isinstance(other, int):
            return _Index(self.role, self.table, self.shift + other)
        if self._pairs_with(other, ("query", "key")) and other.shift == 0:
            return _Index("difference", self.table)
        raise _NotUnderstoodError

    def __abs__(self) -> "_Index":
        if self.role == "difference" and self.shift == 0:
            return _Index("distance", self.table)
        raise _NotUnderstoodError


class _TableLookups(TorchFunctionMode):
    """Gives `table[batch, index]` a meaning, and refuses every other use of a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Index:
        if len(args) == 2 and isinstance(args[0], Tensor) and isinstance(args[1], tuple) and len(args[1]) == 2:
            batch, index = args[1]
            symbols = isinstance(batch, _Index) and isinstance(index, _Index)
            if symbols and batch.role == "batch" and index.table is None and index.shift == 0:
                return _Index(index.role, args[0])
        raise _NotUnderstoodError


def read_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """None unless the function is made of causality, a window and packed documents alone."""
    if mask_function is causal_mask_function:
        return Rule(causal=True)
    if mask_function is bidirectional_mask_function:
        return Rule()
    try:
        with _TableLookups():
            rule = mask_function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except (_NotUnderstoodError, AttributeError, TypeError):
        return None
    if not isinstance(rule, Rule) or (rule.behind is not None and (rule.around is not None or not rule.causal)):
        return None
    # Position ids count up by one inside a document, so only there are their distances those of the indices.
    if rule.renumbered and rule.documents is None:
        return None
    return rule
