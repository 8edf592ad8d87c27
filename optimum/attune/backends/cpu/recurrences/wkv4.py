"""Launches wkv4's kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base import EMPTY_MAX, state_dtype
from ...kernels.recurrence import Recurrence, Tensors
from . import wkv4_kernels
from .lanes import LANES
from .launching import array, boundaries, by_token, launch, room_for, threads_for

MAX_WIDTH = 256  # channels in a task: a span of their states fits the second-level cache
ELEMENT_WORK = 128  # one token of one channel, in multiply-adds

_NO_MASK, _NO_MARKS = np.empty(0, np.bool_), np.empty((0, 3, 0))
_SPARE = 2  # torch.compile would compile again for a size that may be 0 or 1.


def empty_kept(call: Recurrence) -> Tensors:
    k = call.inputs[0]
    batch, tokens, channels = k.shape
    return (k.new_zeros((batch * tokens - 1) // wkv4_kernels.SPAN * 3 * channels + _SPARE, dtype=torch.float64),)


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    k = call.inputs[0]
    dtype = state_dtype(k.dtype)
    out, final = room_for(k, k.shape, dtype), call.empty_state()
    kept = empty_kept(call) if call.trains else ()
    _launch(wkv4_kernels.forward, call, kept, by_token(out, dtype), _arrays(final, dtype))
    return out if dtype == k.dtype else out.to(k.dtype), final if call.output_final_state else (), kept


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    k = call.inputs[0]
    dtype, channels = state_dtype(k.dtype), k.shape[2]
    d_k, d_v, d_initial = room_for(k, k.shape, dtype), room_for(k, k.shape, dtype), call.empty_state()
    d_w_and_u = k.new_zeros(call.sequences, 2, channels + -channels % LANES, dtype=torch.float64)
    d_final = d_final or (torch.zeros_like(d_initial[0]),) * 3
    given = by_token(d_out, dtype), _arrays(d_final, dtype)
    found = by_token(d_k, dtype), by_token(d_v, dtype), d_w_and_u.numpy(), _arrays(d_initial, dtype)
    _launch(wkv4_kernels.backward, call, kept, *given, *found)
    d_w, d_u = (part[:, :channels].sum(dim=0) for part in d_w_and_u.unbind(dim=1))
    gradients = (d_k, d_v, d_w, d_u, *d_initial)
    return tuple(gradient.to(x.dtype) for gradient, x in zip(gradients, call.inputs + call.state, strict=False))


def _arrays(parts: Tensors, dtype: torch.dtype) -> tuple[np.ndarray, ...]:
    return tuple([array(part, dtype) for part in parts])


def _launch(kernel: Any, call: Recurrence, kept: Tensors, *rest: Any) -> None:
    k, v, w, u = call.inputs
    dtype, channels, sequences = state_dtype(k.dtype), k.shape[2], call.sequences
    keys, values = by_token(k, dtype), by_token(v, dtype)
    real = _NO_MASK if call.key_mask is None else by_token(call.key_mask, torch.bool)
    marks = array(kept[0], torch.float64)[:-_SPARE].reshape(-1, 3, channels) if kept else _NO_MARKS
    initial = _arrays(call.state, dtype) or tuple(
        np.full((sequences, channels), fill, keys.dtype) for fill in (0.0, 0.0, EMPTY_MAX)
    )
    threads = threads_for(keys.size * ELEMENT_WORK)
    blocks = -(-channels // MAX_WIDTH)
    blocks += -blocks % -(-threads // sequences)  # so that the threads get equal shares
    width = -(-channels // (blocks * LANES)) * LANES
    inputs = keys, values, array(w, dtype), array(u, dtype)
    launch(kernel, threads, boundaries(call), width, real, *inputs, initial, marks, *rest)
