"""activation(gate) * up.

Tensors are [rows, width]; if it is gated without UP, GATE is [rows, 2 * width] and holds both.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..launching import ceil_div, dense, kernel, launch
from .results import dense_like, empty_glu, empty_glu_gradients

TILE = 1024


class Spec(NamedTuple):
    width: int
    block: int
    blocks: int  # in a row
    erf: bool
    cubic: bool  # GELU's tanh form is x * sigmoid(a cubic of x), as SiLU is x * sigmoid(x).
    power: int  # of ReLU; 0 for the others
    gated: bool
    warps: int = 4
    stages: int = 1


@triton.jit
def activation(x, SPEC: tl.constexpr):
    """Its value and its slope."""
    if SPEC.power > 0:
        x = tl.where(x < 0, 0.0, x)  # -inf gives 0, and NaN stays.
    if SPEC.power == 1:
        share = tl.where(x > 0, 1.0, 0.0)
        rise = 0.0
    elif SPEC.power == 2:
        share = x
        rise = tl.where(x > 0, 1.0, 0.0)
    elif SPEC.erf:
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
def places(GATE, UP, SPEC: tl.constexpr):
    """This program's pointers into a gate and an up, its offsets in a [rows, width] tensor, and which are inside."""
    row = (tl.program_id(0) // SPEC.blocks).to(tl.int64)
    columns = tl.program_id(0) % SPEC.blocks * SPEC.block + tl.arange(0, SPEC.block)
    offsets = row * SPEC.width + columns
    if not SPEC.gated:
        gate = GATE + offsets
        up = gate
    elif UP is None:
        gate = GATE + row * SPEC.width + offsets
        up = gate + SPEC.width
    else:
        gate = GATE + offsets
        up = UP + offsets
    return gate, up, offsets, columns < SPEC.width


@kernel
def glu_kernel(GATE, UP, OUT, SPEC: tl.constexpr):
    gates, ups, offsets, inside = places(GATE, UP, SPEC)
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32) if SPEC.gated else 1.0
    value, _ = activation(gate, SPEC)
    tl.store(OUT + offsets, (value * up).to(OUT.dtype.element_ty), mask=inside)


@kernel
def glu_backward_kernel(GATE, UP, D_OUT, D_GATE, D_UP, OUT, SPEC: tl.constexpr):
    """OUT, if given, gets the forward result again. Either it or D_UP may be D_OUT."""
    gates, ups, offsets, inside = places(GATE, UP, SPEC)
    d_gates, d_ups, _, _ = places(D_GATE, D_UP, SPEC)
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(ups, mask=inside, other=0.0).to(tl.float32) if SPEC.gated else 1.0
    d_out = tl.load(D_OUT + offsets, mask=inside, other=0.0).to(tl.float32)
    value, slope = activation(gate, SPEC)
    tl.debug_barrier()  # In a narrow tile, several threads read each element.
    tl.store(d_gates, (d_out * up * slope).to(D_GATE.dtype.element_ty), mask=inside)
    if SPEC.gated:
        tl.store(d_ups, (d_out * value).to(D_GATE.dtype.element_ty), mask=inside)
    if OUT is not None:
        tl.store(OUT + offsets, (value * up).to(OUT.dtype.element_ty), mask=inside)


@functools.cache
def spec_for(width: int, name: str, gated: bool) -> Spec:
    block, power = min(TILE, triton.next_power_of_2(width)), {"relu": 1, "relu2": 2}.get(name, 0)
    return Spec(width, block, ceil_div(width, block), name == "gelu", name == "gelu_tanh", power, gated)


def forward(gate: Tensor, up: Tensor | None, name: str, gated: bool) -> Tensor:
    out = empty_glu(gate, up, name, gated)
    spec = spec_for(out.shape[-1], name, gated)
    tensors = (dense(gate), None if up is None else dense(up), out)
    launch(glu_kernel, out.numel() // spec.width * spec.blocks, spec, tensors)
    return out


def backward(
    gate: Tensor, up: Tensor | None, d_out: Tensor, name: str, gated: bool, out: Tensor | None = None
) -> list[Tensor]:
    return _fill(empty_glu_gradients(gate, up, d_out, name, gated), gate, up, d_out, name, gated, out)


def backward_in_place(gate: Tensor, up: Tensor | None, d_out: Tensor, name: str, gated: bool) -> list[Tensor]:
    """The gradient of `up` takes the place of `d_out`."""
    if up is None or d_out.dtype is not up.dtype:
        return backward(gate, up, d_out, name, gated)
    d_out = dense(d_out)
    return _fill([dense_like(gate), d_out], gate, up, d_out, name, gated, None)


def _fill(
    found: list[Tensor], gate: Tensor, up: Tensor | None, d_out: Tensor, name: str, gated: bool, out: Tensor | None
) -> list[Tensor]:
    spec = spec_for(d_out.shape[-1], name, gated)
    up, d_up = (None, None) if up is None else (dense(up), found[1])
    tensors = (dense(gate), up, dense(d_out), found[0], d_up, out)
    launch(glu_backward_kernel, d_out.numel() // spec.width * spec.blocks, spec, tensors)
    return found
