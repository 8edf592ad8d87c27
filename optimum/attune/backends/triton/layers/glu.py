"""activation(gate) * up. Tensors are [rows, width]; without UP, GATE is [rows, 2 * width] and holds both."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launching import ceil_div, dense, kernel, launch
from .results import empty_glu, empty_glu_gradients

TILE = 1024


class Spec(NamedTuple):
    width: int
    block: int
    blocks: int  # in a row
    erf: bool
    cubic: bool  # GELU's tanh form is x * sigmoid(a cubic of x), as SiLU is x * sigmoid(x).
    warps: int = 4
    stages: int = 1


@triton.jit
def _activation(x, SPEC: tl.constexpr):
    """Its value and its slope."""
    if SPEC.erf:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif SPEC.cubic:
        share = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        rise = share * (1.0 - share) * (1.5957691216057308 + 0.21406444881780076 * x * x)
    else:
        share = tl.sigmoid(x)
        rise = share * (1.0 - share)
    return x * share, share + x * rise


@triton.jit
def _places(GATE, UP, SPEC: tl.constexpr):
    """This program's pointers into a gate and an up, its offsets in a [rows, width] tensor, and which are inside."""
    row = (tl.program_id(0) // SPEC.blocks).to(tl.int64)
    columns = tl.program_id(0) % SPEC.blocks * SPEC.block + tl.arange(0, SPEC.block)
    offsets = row * SPEC.width + columns
    if UP is None:
        gate = GATE + row * SPEC.width + offsets
        up = gate + SPEC.width
    else:
        gate = GATE + offsets
        up = UP + offsets
    return gate, up, offsets, columns < SPEC.width


@kernel
def glu_kernel(GATE, UP, OUT, SPEC: tl.constexpr):
    gates, ups, offsets, inside = _places(GATE, UP, SPEC)
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32)
    value, _ = _activation(gate, SPEC)
    tl.store(OUT + offsets, (value * up).to(OUT.dtype.element_ty), mask=inside)


@kernel
def glu_backward_kernel(GATE, UP, D_OUT, D_GATE, D_UP, OUT, SPEC: tl.constexpr):
    """OUT, if given, gets the forward result again. It may be D_OUT."""
    gates, ups, offsets, inside = _places(GATE, UP, SPEC)
    d_gates, d_ups, _, _ = _places(D_GATE, D_UP, SPEC)
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32)
    d_out = tl.load(D_OUT + offsets, mask=inside, other=0.0).to(tl.float32)
    value, slope = _activation(gate, SPEC)
    tl.store(d_gates, (d_out * up * slope).to(D_GATE.dtype.element_ty), mask=inside)
    tl.store(d_ups, (d_out * value).to(D_GATE.dtype.element_ty), mask=inside)
    if OUT is not None:
        tl.debug_barrier()  # In a narrow tile, several threads read each element.
        tl.store(OUT + offsets, (value * up).to(OUT.dtype.element_ty), mask=inside)


@functools.cache
def _spec(width: int, activation: str) -> Spec:
    block = min(TILE, triton.next_power_of_2(width))
    return Spec(width, block, ceil_div(width, block), activation == "gelu", activation == "gelu_tanh")


def forward(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    out = empty_glu(gate, up, activation)
    spec = _spec(out.shape[-1], activation)
    tensors = (dense(gate), None if up is None else dense(up), out)
    launch(glu_kernel, out.numel() // spec.width * spec.blocks, spec, tensors)
    return out


def backward(
    gate: Tensor, up: Tensor | None, d_out: Tensor, activation: str, out: Tensor | None = None
) -> list[Tensor]:
    found = empty_glu_gradients(gate, up, d_out, activation)
    spec = _spec(d_out.shape[-1], activation)
    up, d_up = (None, None) if up is None else (dense(up), found[1])
    tensors = (dense(gate), up, dense(d_out), found[0], d_up, out)
    launch(glu_backward_kernel, d_out.numel() // spec.width * spec.blocks, spec, tensors)
    return found
