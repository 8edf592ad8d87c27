"""Asks for memory ahead of its use. One head's rows lie too far apart for the processor to see them coming.

Asking for a whole tile at once stalls as reading it would. So addresses wait in a queue, and products ask for a few as
they go. None of this changes a result, and an address outside an array is harmless.
"""

from typing import Any, no_type_check

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .launching import helper, inlined

CACHE_LINE = 64
_RUN = 4 * CACHE_LINE  # the bytes that one address stands for
_SLOTS = 512  # a ring, followed by the two counts
_ADDED, _ASKED = _SLOTS, _SLOTS + 1


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        to_read, second_level, as_data = word(0), word(2), word(1)
        builder.call(function, [builder.inttoptr(values[0], cgutils.voidptr_t), to_read, second_level, as_data])

    return types.none(types.intp), emit


@inlined
@no_type_check
def prefetch(matrix, row, column):
    _prefetch(np.intp(matrix.ctypes.data) + row * matrix.strides[0] + column * matrix.strides[1])


def new_queue() -> np.ndarray:
    return np.zeros(_SLOTS + 2, np.intp)


@helper
@no_type_check
def expect(queue, x, place):
    """`place` is the first row, the number of rows and the head in `x` `[rows, heads, columns]`."""
    first, count, head = place
    added, start = queue[_ADDED], np.intp(x.ctypes.data) + first * x.strides[0] + head * x.strides[1]
    for offset in range(0, x.strides[1], _RUN):
        for row in range(count):
            queue[added % _SLOTS] = start + row * x.strides[0] + offset
            added += 1
    queue[_ADDED], queue[_ASKED] = added, max(queue[_ASKED], added - _SLOTS)


@inlined
@no_type_check
def ask_for_next(queue):
    asked = queue[_ASKED]
    if asked < queue[_ADDED]:
        address, queue[_ASKED] = queue[asked % _SLOTS], asked + 1
        for offset in range(0, _RUN, CACHE_LINE):
            _prefetch(address + offset)
