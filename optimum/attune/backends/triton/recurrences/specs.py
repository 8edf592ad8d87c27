"""What is fixed when a kernel of gated linear attention is compiled. No length, batch size or scalar's value is."""

import functools
from typing import NamedTuple

import torch

from ..launching import block_for, ceil_div


class Shape(NamedTuple):
    heads: int  # of b, y, the gates and the state
    group: int  # heads of a and x for each of those
    gated: int  # M
    plain: int  # D
    half: bool  # whether the operands of products have 16 bits, or else are float32
    float16: bool  # whether those are float16, whose range a sum over many tokens outgrows
    precision: str
    softmax: bool  # whether a is a softmax over M that the kernels take, and take back, themselves


class ChunkSpec(NamedTuple):
    heads: int
    group: int
    gated: int
    plain: int
    half: bool
    float16: bool
    precision: str
    softmax: bool
    all_heads: int
    block_m: int
    block_d: int
    m_blocks: int
    d_blocks: int
    warps: int
    stages: int
    registers: int | None
    reverse: bool


class StepSpec(NamedTuple):
    heads: int
    group: int
    key_dim: int
    value_dim: int
    slots: int
    block_k: int
    block_v: int
    block_m: int
    v_blocks: int
    warps: int = 4
    stages: int = 1


class PatternSpec(NamedTuple):
    warps: int = 4
    stages: int = 1


# Rows of tiles are never narrower than 128 bytes, even for small heads, so that shared memory holds them all in one
# way. ptxas 12.8 to 13.0 miscompiles Hopper's matrix instructions where one address serves tiles held in two ways.
HALF_BLOCK, FLOAT_BLOCK = 64, 32
# By kernel: the largest block_d, warps, stages, and a limit on registers that lets Hopper run more programs at once.
HALF_TILINGS = {
    "states": (128, 4, 3, None),
    "d_states": (128, 4, 3, None),
    "by_x": (64, 4, 3, 168),
    "by_y": (64, 4, 3, None),
    "by_a": (64, 4, 3, None),
    "by_gated": (64, 4, 2, None),
}
FLOAT_TILING = (FLOAT_BLOCK, 4, 1, None)
STEP_TILE = 4096  # elements of a state that a program holds at once
MOST_STEP_SLOTS = 512


@functools.cache
def shape_of(heads: int, group: int, gated: int, plain: int, dtype: torch.dtype, tf32: bool, scores: bool) -> Shape:
    half, precision = dtype != torch.float32, "tf32" if tf32 and dtype == torch.float32 else "tf32x3"
    softmax = scores and gated <= (HALF_BLOCK if half else FLOAT_BLOCK)
    return Shape(heads, group, gated, plain, half, dtype == torch.float16, precision, softmax)


@functools.cache
def chunk_spec(kernel: str, shape: Shape) -> ChunkSpec:
    largest_d, warps, stages, registers = HALF_TILINGS[kernel] if shape.half else FLOAT_TILING
    if shape.float16 and not kernel.endswith("states"):
        stages, registers = 1, None  # Its tiles of states are twice as large.
    if kernel == "states":
        shape = shape._replace(group=1)  # It reads b and y alone.
    block_m = HALF_BLOCK if shape.half else FLOAT_BLOCK
    block_d = max(block_m, block_for(shape.plain, largest_d))
    blocks = (block_m, block_d, ceil_div(shape.gated, block_m), ceil_div(shape.plain, block_d))
    return ChunkSpec(*shape, shape.heads * shape.group, *blocks, warps, stages, registers, kernel == "d_states")


@functools.cache
def step_spec(heads: int, group: int, key_dim: int, value_dim: int, slots: int) -> StepSpec:
    """wkv6 has no slots, and is given 64 for the size of its tiles."""
    block_m = block_for(slots, MOST_STEP_SLOTS)
    block_k, block_v = block_for(key_dim, STEP_TILE // block_m), block_for(value_dim, STEP_TILE // block_m)
    return StepSpec(heads, group, key_dim, value_dim, slots, block_k, block_v, block_m, ceil_div(value_dim, block_v))
