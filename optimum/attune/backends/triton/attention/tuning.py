"""The shipped table of tile sizes. Nothing is searched at run time."""

from typing import Literal, NamedTuple, get_args

from ..launching import INTERPRETER, Card

Pass = Literal["forward", "decode", "d_q", "d_kv"]
Workload = Literal["plain", "ragged", "heavy"]  # ragged: key mask or packed; heavy: bias, dropout or soft cap


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # a cap per thread, to fit more programs on a multiprocessor


class Row(NamedTuple):
    """`d_q.block_m` must be a multiple of `d_kv.block_m`: one kernel pads the row statistics for the other.

    With a bias and the copy engine, `d_kv.block_m` is at most 64: a copy is at most 256 numbers wide.
    """

    forward: Tiling
    d_q: Tiling
    d_kv: Tiling
    decode: Tiling


T = Tiling
# Small and oblong, so that short test inputs cross every kind of tile boundary.
_INTERPRETED = Row(T(64, 32, 4, 1), T(64, 32, 4, 1), T(32, 64, 4, 1), T(16, 32, 4, 1))

# By (bytes per element, padded head size). Fits 99 KiB of shared memory, the least of any supported card.
_ANY_CARD = {
    (2, 64): Row(T(64, 64, 4, 2), T(64, 64, 4, 2), T(32, 64, 4, 2), T(16, 64, 4, 3)),
    (2, 128): Row(T(64, 32, 4, 2), T(64, 32, 4, 2), T(32, 64, 4, 2), T(16, 64, 4, 3)),
    (2, 256): Row(T(64, 16, 4, 2), T(32, 32, 4, 1), T(32, 32, 4, 2), T(16, 32, 4, 3)),
    (4, 64): Row(T(32, 32, 4, 2), T(32, 32, 4, 1), T(32, 32, 4, 1), T(16, 32, 4, 2)),
    (4, 128): Row(T(32, 32, 4, 1), T(16, 32, 4, 1), T(16, 32, 4, 1), T(16, 32, 4, 2)),
    (4, 256): Row(T(16, 16, 4, 1), T(16, 16, 4, 1), T(16, 16, 4, 1), T(16, 16, 4, 1)),
}

# Measured on an H200. Two or more small programs per multiprocessor beat one large one, because one's softmax then
# overlaps another's matrix products. At head size 64 the copy engine gains less than its descriptors cost the host.
_DECODE = T(16, 64, 4, 3)
_FLOAT32_64 = Row(T(128, 64, 8, 2), T(64, 64, 4, 1), T(32, 64, 4, 1), T(16, 32, 4, 2))
_FLOAT32_128 = Row(T(32, 32, 4, 2), T(32, 32, 4, 2), T(32, 32, 4, 2), T(16, 32, 4, 2))
_HALF_256 = Row(T(128, 64, 8, 2, True), T(128, 32, 8, 2, True), T(64, 64, 8, 2, True), T(16, 32, 4, 3))
_HOPPER: dict[tuple[int, int, Workload], Row] = {
    (2, 64, "plain"): Row(T(64, 64, 4, 3, False, 128), T(64, 64, 4, 3), T(64, 64, 4, 3), _DECODE),
    (2, 64, "ragged"): Row(T(64, 64, 4, 3, False, 128), T(64, 64, 4, 3, False, 168), T(64, 64, 4, 3), _DECODE),
    (2, 64, "heavy"): Row(T(64, 64, 4, 3), T(64, 32, 4, 3), T(32, 64, 4, 3), _DECODE),
    (2, 128, "plain"): Row(T(64, 64, 4, 3, True), T(64, 64, 4, 2, True), T(64, 128, 8, 3, True), _DECODE),
    (2, 128, "ragged"): Row(T(128, 64, 8, 2, True, 128), T(64, 64, 4, 2, True), T(32, 64, 4, 3, True), _DECODE),
    (2, 128, "heavy"): Row(T(64, 64, 4, 2, True), T(64, 64, 4, 2, True), T(32, 64, 4, 3, True), _DECODE),
    (2, 256, "plain"): _HALF_256._replace(d_q=T(128, 32, 8, 3, True)),
    (2, 256, "ragged"): _HALF_256,
    (2, 256, "heavy"): _HALF_256._replace(forward=T(64, 32, 4, 2, True)),
    **{(4, 64, workload): _FLOAT32_64 for workload in get_args(Workload)},
    **{(4, 128, workload): _FLOAT32_128 for workload in get_args(Workload)},
}


def tiling(card: Card, kernel_pass: Pass, width: int, item_bytes: int, workload: Workload) -> Tiling:
    size = (item_bytes, max(width, 64))
    row = _INTERPRETED if card == INTERPRETER else _ANY_CARD[size]
    if card.capability == 90:
        row = _HOPPER.get((*size, workload), row)
    return getattr(row, kernel_pass)
