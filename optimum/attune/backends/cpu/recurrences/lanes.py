"""Vectors of 16 numbers for Numba kernels. LLVM maps them to whatever registers the processor has.

Numba's own vectoriser keeps no tile in registers across a loop, and calls `exp` once for each number.
Numba's cache notices a change to a kernel's own file only: after editing this one, delete `__pycache__`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
BLOCK = 8
_INT32 = ir.IntType(32)
_MAY_FUSE = ("contract",)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _picked(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _converted(context: Any, builder: Any, value: Any, given: Any, dtype: Any) -> Any:
    """A number or lanes, as lanes of `dtype`."""
    wanted = context.get_value_type(Lanes(dtype))
    if not isinstance(given, Lanes):
        first = builder.insert_element(wanted(None), context.cast(builder, value, given, dtype), _INT32(0))
        return _picked(builder, first, [0] * LANES)
    if given.dtype == dtype:
        return value
    return (builder.fpext if dtype == types.float64 else builder.fptrunc)(value, wanted)


def _define(functions: list[Any], emit: Callable[..., Any], result: Any = None) -> None:
    """An operator between lanes and lanes, or lanes and a number."""

    def dtype_of(*operands: Any) -> Any:
        return next((it.dtype for it in operands if isinstance(it, Lanes)), None)

    def typer(left: Any, right: Any) -> Any:
        return None if dtype_of(left, right) is None else Lanes(result or dtype_of(left, right))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_converted(context, builder, *pair, dtype_of(*signature.args)) for pair in pairs))

    for function in functions:
        type_callable(function)(lambda context: typer)
        for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(function, *operands)(lower)


_define([operator.add, operator.iadd], lambda builder, x, y: builder.fadd(x, y, flags=_MAY_FUSE))
_define([operator.sub, operator.isub], lambda builder, x, y: builder.fsub(x, y, flags=_MAY_FUSE))
_define([operator.mul, operator.imul], lambda builder, x, y: builder.fmul(x, y, flags=_MAY_FUSE))
_define([operator.truediv], lambda builder, x, y: builder.fdiv(x, y))
_define([operator.gt], lambda builder, x, y: builder.fcmp_ordered(">", x, y), types.boolean)
_define([operator.eq], lambda builder, x, y: builder.fcmp_ordered("==", x, y), types.boolean)


@intrinsic
def filled(typing: Any, like: Any, number: Any) -> Any:
    """A number in every lane, or given lanes, in the dtype of an array or of other lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _converted(context, builder, values[1], number, like.dtype)

    return Lanes(like.dtype)(like, number), emit


@intrinsic
def widened(typing: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _converted(context, builder, values[0], x, types.float64)

    return Lanes(types.float64)(x), emit


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """One of the two alternatives may be a number."""
    lanes = chosen if isinstance(chosen, Lanes) else other

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], (chosen, other), strict=True)
        return builder.select(values[0], *(_converted(context, builder, *pair, lanes.dtype) for pair in pairs))

    return lanes(condition, chosen, other), emit


def _reduction(join: Callable[..., Any]) -> Any:
    def reduce(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (vector,) = values
            while (half := vector.type.count // 2) > 0:
                low, high = _picked(builder, vector, range(half)), _picked(builder, vector, range(half, 2 * half))
                vector = join(builder, low, high)
            return builder.extract_element(vector, _INT32(0))

        return x.dtype(x), emit

    return intrinsic(reduce)


total = _reduction(lambda builder, x, y: builder.fadd(x, y))
largest = _reduction(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@intrinsic
def exp_parts(typing: Any, x: Any) -> Any:
    """`exp(x)` as a power of two and the rest. Apart, they hold a decay whose sum would round to 1.

    Overflow gives infinity or NaN.
    """
    bits = x.dtype.bitwidth
    mantissa, bias, degree = (23, 127, 7) if bits == 32 else (52, 1023, 12)
    log2_head, log2_tail = 0.693359375, -2.1219444005469058e-4  # The head's multiples are exact.

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (power,) = values
        floats, integers = power.type, ir.VectorType(ir.IntType(bits), LANES)

        def fused(left: Any, right: Any, addend: Any) -> Any:
            return builder.fadd(builder.fmul(left, right, flags=_MAY_FUSE), addend, flags=_MAY_FUSE)

        def constant(number: float) -> Any:
            return floats([number] * LANES)

        # At these ends the exponent's bits spell 0 and infinity. NaN passes both tests.
        for test, end in (("<", -bias * math.log(2)), (">", (bias + 1) * math.log(2))):
            power = builder.select(builder.fcmp_ordered(test, power, constant(end)), constant(end), power)
        rounder = constant(
            1.5 * 2.0**mantissa + bias
        )  # Adding it leaves the nearest integer, biased, in the lowest bits.
        rounded = fused(power, constant(1 / math.log(2)), rounder)
        twos = builder.fsub(rounded, rounder)
        rest = fused(twos, constant(-log2_tail), fused(twos, constant(-log2_head), power))
        series = constant(1 / math.factorial(degree))
        for order in range(degree - 1, 0, -1):
            series = fused(series, rest, constant(1 / math.factorial(order)))
        head = builder.bitcast(builder.shl(builder.bitcast(rounded, integers), integers([mantissa] * LANES)), floats)
        tail = builder.fmul(builder.fmul(head, rest), series, flags=_MAY_FUSE)
        return context.make_tuple(builder, signature.return_type, [head, tail])

    return types.UniTuple(x, 2)(x), emit


def _address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """Where a tuple of indices points in a contiguous array, and how many numbers its row has left."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    index = [context.cast(builder, value, given, types.intp) for value, given in pairs]
    first = cgutils.get_item_pointer(context, builder, array_type, array, index)
    left = builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], index[-1])
    return builder.bitcast(first, context.get_value_type(Lanes(array_type.dtype)).as_pointer()), left


def _load_and_store(bounded: bool) -> tuple[Any, Any]:
    def load(typing: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (address, left), size = _address(context, builder, signature, values), array.dtype.bitwidth // 8
            if not bounded:
                return builder.load(address, align=size)
            source = cgutils.alloca_once_value(builder, address)
            with cgutils.if_unlikely(builder, builder.icmp_signed("<", left, left.type(LANES))):
                spare = cgutils.alloca_once_value(builder, context.get_constant_null(signature.return_type))
                cgutils.raw_memcpy(builder, spare, address, left, size)
                builder.store(spare, source)
            return builder.load(builder.load(source), align=size)

        return Lanes(array.dtype)(array, index), emit

    def store(typing: Any, array: Any, index: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            (address, left), size = _address(context, builder, signature, values), array.dtype.bitwidth // 8
            vector = _converted(context, builder, values[2], x, array.dtype)
            if not bounded:
                builder.store(vector, address, align=size)
                return
            with builder.if_else(builder.icmp_signed("<", left, left.type(LANES)), likely=False) as (at_end, inside):
                with at_end:
                    cgutils.raw_memcpy(builder, address, cgutils.alloca_once_value(builder, vector), left, size)
                with inside:
                    builder.store(vector, address, align=size)

        return types.none(array, index, x), emit

    return intrinsic(load), intrinsic(store)


load, store = _load_and_store(bounded=False)  # for arrays whose rows are whole vectors
load_part, store_part = _load_and_store(bounded=True)  # These stop at the row's end; the lanes past it load as 0.


@intrinsic
def transpose_block(typing: Any, out: Any, out_index: Any, matrix: Any, index: Any) -> Any:
    """A square of `BLOCK` rows, by the shuffles that x86 has single instructions for."""
    # Each stage mixes the rows that are `distance` apart.
    stages = (
        (1, [0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    )

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        number, size = context.get_value_type(out.dtype), out.dtype.bitwidth // 8

        def addresses(at: int) -> list[Any]:
            array = context.make_array(signature.args[at])(context, builder, values[at])
            columns = cgutils.unpack_tuple(builder, array.shape)[1]
            first, _ = _address(context, builder, types.none(*signature.args[at:]), values[at:])
            first = builder.bitcast(first, number.as_pointer())
            starts = [builder.gep(first, [builder.mul(columns, columns.type(row))]) for row in range(BLOCK)]
            return [builder.bitcast(start, ir.VectorType(number, BLOCK).as_pointer()) for start in starts]

        rows = [builder.load(address, align=size) for address in addresses(2)]
        for distance, *picks in stages:
            masks = [ir.Constant(ir.VectorType(_INT32, BLOCK), lanes) for lanes in picks]
            rows = [
                builder.shuffle_vector(rows[row & ~distance], rows[row | distance], masks[bool(row & distance)])
                for row in range(BLOCK)
            ]
        for row, address in zip(rows, addresses(0), strict=True):
            builder.store(row, address, align=size)

    return types.none(out, out_index, matrix, index), emit
