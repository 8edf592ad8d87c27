"""Launches the kernels of the gated delta rule."""

from typing import Any

import numpy as np
from torch import Tensor

from ...base import state_dtype
from ...kernels.recurrence import Recurrence, Tensors
from . import delta_kernels
from .delta_kernels import ROWS, SEGMENT
from .lanes import LANES
from .launching import boundaries, by_token, launch, room_for, threads_for
from .tiles import new_tiles


def _kept_shape(call: Recurrence) -> tuple[int, ...]:
    _, k, v, _, _ = call.inputs
    slots = v.shape[0] * v.shape[1] // SEGMENT + call.sequences + 1  # torch.compile sets a size of 1 apart.
    return slots, v.shape[2], *(size + -size % LANES for size in (v.shape[3], k.shape[3]))


def empty_kept(call: Recurrence) -> Tensors:
    """The state before each segment."""
    return (call.inputs[0].new_empty(_kept_shape(call), dtype=state_dtype(call.inputs[0].dtype)),)


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    v, final = call.inputs[2], _copy_of(call.state, call)
    out = room_for(v, v.shape, final.dtype)
    kept = room_for(v, _kept_shape(call) if call.trains else (0, 0, 0, 0), final.dtype)
    _launch(delta_kernels.forward, call, final, kept.numpy(), by_token(out, out.dtype))
    return out.to(v.dtype), (final,) if call.output_final_state else (), (kept,) if call.trains else ()


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    d_initial = _copy_of(d_final, call)
    found = [room_for(x, x.shape, d_initial.dtype) for x in call.inputs]
    found[0].zero_(), found[1].zero_()  # Each value head adds its share.

    def with_own_past(counter: np.ndarray, keyed: np.ndarray, *arguments: Any) -> None:
        past = new_tiles(1, (SEGMENT + 1) * ROWS, keyed.shape[2], keyed.dtype).reshape(-1, ROWS, keyed.shape[2])
        delta_kernels.backward(counter, keyed, *arguments, past)

    arrays = tuple(by_token(x, x.dtype) for x in found)
    _launch(with_own_past, call, d_initial, kept[0].numpy(force=True), by_token(d_out, d_initial.dtype), arrays)
    gradients = tuple(d.to(x.dtype) for d, x in zip(found, call.inputs, strict=True))
    return (*gradients, d_initial) if call.state else gradients


def _copy_of(state: Tensors, call: Recurrence) -> Tensor:
    (room,) = call.empty_state()
    return room.copy_(state[0].detach()) if state else room.zero_()


def _launch(kernel: Any, call: Recurrence, edges: Tensor, *rest: Any) -> None:
    inputs, (_, _, key_dim, value_dim) = tuple(by_token(x, edges.dtype) for x in call.inputs), edges.shape
    arguments = boundaries(call), call.scale, bool(call.flags), inputs, edges.numpy(), *rest
    sizes = (4, SEGMENT, key_dim), (4, SEGMENT, value_dim), (1, LANES, SEGMENT), (2, value_dim, key_dim)

    def with_own_tiles(counter: np.ndarray) -> None:
        keyed, valued, gates, states = (new_tiles(*size, inputs[0].dtype) for size in sizes)
        kernel(counter, keyed, valued, gates[0], states, *arguments)

    launch(with_own_tiles, min(threads_for(4 * inputs[2].size * key_dim), len(edges) * inputs[0].shape[1]))
