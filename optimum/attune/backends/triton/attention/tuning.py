"""The shipped table of tile sizes. Nothing is searched at run time."""

from typing import Literal, NamedTuple

from ..launching import INTERPRETER, Card

Pass = Literal["forward", "decode", "d_q", "d_kv"]


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # a cap per thread, to fit more programs on a multiprocessor
    x: int = 0


def tiling(card: Card, kernel_pass: Pass, width: int, item_bytes: int, heavy: bool) -> Tiling:
    if card == INTERPRETER:
        return {"forward": Tiling(64, 32, 4, 1), "decode": Tiling(16, 32, 4, 1), "d_q": Tiling(64, 32, 4, 1), "d_kv": Tiling(32, 64, 4, 1)}[kernel_pass]
    if item_bytes == 4 or width > 128:
        return Tiling(16 if kernel_pass == "decode" else 32, 32, 4, 1)
    return {"forward": Tiling(64, 64, 4, 2), "decode": Tiling(16, 64, 4, 2), "d_q": Tiling(64, 64, 4, 2), "d_kv": Tiling(32, 64, 4, 2)}[kernel_pass]
