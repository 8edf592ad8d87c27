"""The recurrences in few, large operations: `portable`'s chunks in wider strips, with `gated`'s matrix products."""

import functools
from types import ModuleType, SimpleNamespace

from ..portable.recurrences import StripKernels, gated_delta_rule, gsa, wkv4, wkv6
from . import gated

_WIDENING = 8  # A card has the memory, and compiles and dispatches each strip's operations one by one.


def _in_products(maths: ModuleType, widening: int) -> StripKernels:
    passes = {name: functools.partial(getattr(maths, name), form=gated) for name in ("forward", "backward")}
    return StripKernels(SimpleNamespace(CHUNK=maths.CHUNK, HEAD_AXES=maths.HEAD_AXES, **passes), widening)


WKV4 = StripKernels(wkv4, _WIDENING)
WKV6 = _in_products(wkv6, _WIDENING)
GSA = _in_products(gsa, 2 * _WIDENING)  # Only its slots, which are few, are kept for each level.
GATED_DELTA_RULE = StripKernels(gated_delta_rule, _WIDENING)
