"""What is fixed when a kernel of the gated delta rule is compiled. No length, batch size or scalar's value is."""

import functools
from typing import NamedTuple

from ...launching import block_for, ceil_div


class Shape(NamedTuple):
    heads: int  # of q and k
    value_heads: int
    key_dim: int
    value_dim: int
    half: bool  # whether the inputs, and so the operands of products, have 16 bits
    precision: str
    normalizes: bool


class Spec(NamedTuple):
    heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    half: bool
    precision: str
    normalizes: bool
    group: int
    chunk: int
    levels: int  # log2(chunk)
    block_k: int  # covers the whole key
    block_v: int
    v_blocks: int
    warps: int
    stages: int
    registers: int | None


class Tiling(NamedTuple):
    block_v: int
    warps: int
    stages: int
    registers: int | None = None


# Hopper's matrix instructions need 64 rows. Tiles that large are never narrower than 64 either: see `../specs.py`.
LARGE_CHUNK, SMALL_CHUNK, LARGEST_KEY_OF_LARGE_CHUNKS = 64, 16, 128
HOPPER_TILINGS = {
    "pairs": Tiling(64, 4, 1),
    "walk": Tiling(64, 4, 3),
    "walk_back": Tiling(64, 4, 3),
    # With more stages, Triton 3.6 refills a tile that is read into registers while a product is still reading it.
    "gradients": Tiling(64, 4, 1),
}
LARGE_TILING = Tiling(64, 4, 1)  # fits the 99 KiB of shared memory that every supported card has
SMALL_TILING = Tiling(32, 4, 1)
STEP_TILING = Tiling(32, 4, 1)


def chunk_size(half: bool, key_dim: int) -> int:
    return LARGE_CHUNK if half and key_dim <= LARGEST_KEY_OF_LARGE_CHUNKS else SMALL_CHUNK


@functools.cache
def spec_for(kernel: str, shape: Shape, capability: int) -> Spec:
    chunk = chunk_size(shape.half, shape.key_dim)
    if kernel == "step":
        tiling = STEP_TILING
    elif chunk == SMALL_CHUNK:
        tiling = SMALL_TILING
    else:
        tiling = HOPPER_TILINGS[kernel] if capability == 90 else LARGE_TILING
    if kernel == "pairs" and shape.precision == "tf32x3":
        shape = shape._replace(precision="ieee")  # Tensor cores round towards zero, and parallel keys add that up.
    block_k = max(chunk, block_for(shape.key_dim, 2 * shape.key_dim))
    blocks = (block_k, tiling.block_v, ceil_div(shape.value_dim, tiling.block_v))
    return Spec(*shape, shape.value_heads // shape.heads, chunk, chunk.bit_length() - 1, *blocks, *tiling[1:])
