"""Launches the kernels of wkv6 and gsa. The backward pass recomputes, so nothing is kept."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base import state_dtype
from ...kernels.recurrence import Recurrence, Tensors
from . import chunk, gsa_kernels, step_kernels, wkv6_kernels
from .lanes import LANES
from .launching import array, boundaries, by_token, launch, room_for, threads_for
from .pairs import CHUNK
from .prefetching import new_queue

# Backward holds the states before each chunk. Past this many numbers for a thread, it holds some and replays the rest.
HISTORY_ELEMENTS = 2**22
STEP_WORK = 8  # moving one number of the state through memory, in multiply-adds

_KERNELS = {"wkv6": wkv6_kernels, "gsa": gsa_kernels}
# For each part of the state `[N, H, ., .]`: the axis that does not decay, and the one that does.
_STATE_AXES = {"wkv6": [(3, 2)], "gsa": [(2, 3), (3, 2)]}


def empty_kept(call: Recurrence) -> Tensors:
    return ()


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    first = call.inputs[0]
    dtype, final = state_dtype(first.dtype), call.empty_state()
    out = room_for(first, (*first.shape[:3], call.inputs[2].shape[3]), dtype)
    if first.shape[1] == 1 and call.cu_seqlens is None:
        _one_token(call, out, final)
    else:
        states = _working_copies(call, call.state, final)
        _launch(_KERNELS[call.operation].forward, call, states, 1, by_token(out, dtype))
        if call.output_final_state:
            _copy_back(call, final, states)
    return out.to(first.dtype), final if call.output_final_state else (), ()


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    dtype, d_initial = state_dtype(call.inputs[0].dtype), call.empty_state()
    states, d_states = _working_copies(call, call.state, d_initial), _working_copies(call, d_final, d_initial)
    # wkv6's bonus gets a gradient from each sequence.
    found = [room_for(x, x.shape if x.ndim == 4 else (1, call.sequences, *x.shape), dtype) for x in call.inputs]
    chunks = -(-call.inputs[0].shape[1] // CHUNK)
    size = sum(max(part.shape[1], LANES) * max(part.shape[3], LANES) for part in states)
    span = min(chunks, max(HISTORY_ELEMENTS // size, math.isqrt(chunks)))
    arguments = span, by_token(d_out, dtype), _arrays(found, dtype), _arrays(d_states, dtype)
    _launch(_KERNELS[call.operation].backward, call, states, span + -(-chunks // span), *arguments)
    gradients = tuple(
        (d if x.ndim == 4 else d.sum(dim=(0, 1))).to(x.dtype) for d, x in zip(found, call.inputs, strict=True)
    )
    if not call.state:
        return gradients
    _copy_back(call, d_initial, d_states)
    return gradients + d_initial


def _one_token(call: Recurrence, out: Tensor, final: Tensors) -> None:
    after = [part.numpy() for part in final]
    before = [array(part, out.dtype) for part in call.state] or [np.zeros_like(part) for part in after]
    inputs = [array(x, out.dtype) for x in call.inputs]
    threads = threads_for(STEP_WORK * sum([part.size for part in after]))
    launch(getattr(step_kernels, call.operation), threads, call.scale, *inputs, *before, out.numpy(), *after)


def _as_tokens(call: Recurrence, state: Tensors) -> list[Tensor]:
    """Views `[N, E, H, D]`, in which the kernels reach a state's rows as they reach tokens."""
    return [part.permute(0, e, 1, d) for part, (e, d) in zip(state, _STATE_AXES[call.operation], strict=True)]


def _working_copies(call: Recurrence, given: Tensors, like: Tensors) -> list[Tensor]:
    if not given:
        return [part.new_zeros(part.shape) for part in _as_tokens(call, like)]
    return [part.new_empty(part.shape).copy_(part) for part in _as_tokens(call, given)]


def _copy_back(call: Recurrence, state: Tensors, copies: list[Tensor]) -> None:
    for part, copy in zip(_as_tokens(call, state), copies, strict=True):
        part.copy_(copy)


def _arrays(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[np.ndarray, ...]:
    return tuple(by_token(x if x.ndim == 4 else x[None, None], dtype) for x in tensors)


def _launch(kernel: Any, call: Recurrence, states: list[Tensor], held_states: int, *rest: Any) -> None:
    inputs, bounds = _arrays(call.inputs, states[0].dtype), boundaries(call)
    arguments = bounds, call.scale, inputs, _arrays(states, states[0].dtype), *rest
    (sequences, _, heads, d), sizes, dtype = states[0].shape, [part.shape[1] for part in states], inputs[0].dtype

    def with_own_tiles(counter: np.ndarray) -> None:
        queue = new_queue()
        memories = tuple(chunk.new_memory(held_states, e, d, dtype, queue) for e in sizes)
        kernel(counter, chunk.new_gates(d, dtype), memories, *arguments)

    work = 3 * call.inputs[0].shape[:3].numel() * d * sum(sizes)
    launch(with_own_tiles, min(threads_for(work), sequences * heads))
