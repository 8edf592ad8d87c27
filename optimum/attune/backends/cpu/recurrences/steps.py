"""Launches one token of wkv6 or gsa."""

import numpy as np
from torch import Tensor

from ...recurrence_kernels import Recurrence, Tensors, state_dtype
from . import step_kernels
from .launching import array, launch, threads_for

STATE_WORK = 8  # moving one number of the state through memory, in multiply-adds


def is_decoding(call: Recurrence) -> bool:
    return call.inputs[0].shape[1] == 1 and call.cu_seqlens is None and not call.trains


def run(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    first, step = call.inputs[0], getattr(step_kernels, call.operation)
    dtype, final = state_dtype(first.dtype), call.empty_state()
    out = first.new_empty(*first.shape[:3], call.inputs[2].shape[3], dtype=dtype)
    after = [part.numpy() for part in final]
    before = [array(part, dtype) for part in call.state] or [np.zeros_like(part) for part in after]
    threads = threads_for(STATE_WORK * sum([part.size for part in after]))
    launch(step, threads, call.scale, *[array(x, dtype) for x in call.inputs], *before, out.numpy(), *after)
    return out.to(first.dtype), final if call.output_final_state else (), ()
