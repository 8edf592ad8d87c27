"""wkv6 as one pass of gated linear attention."""

from types import ModuleType

from torch import Tensor

from ...kernels.recurrence import Recurrence, Tensors
from . import gated
from .chunks import Chunks
from .gated import Memory, chunked, unchunked

CHUNK = 64
HEAD_AXES = (2, 2, 2, 2, 0)


def _start(call: Recurrence, chunks: Chunks, form: ModuleType) -> tuple[Tensor, Tensor, Memory]:
    """`form` has the classes of `gated`."""
    (initial,), u = call.state, call.inputs[4]
    r, k, v, w = (chunked(chunks, x, u.shape[0], initial.dtype) for x in call.inputs[:4])
    return r * call.scale, k, form.Memory(chunks, form.Decays(w), k, v, initial, u.to(initial.dtype)[:, None])


def forward(call: Recurrence, chunks: Chunks, form: ModuleType = gated) -> Tensors:
    r, _, memory = _start(call, chunks, form)
    return unchunked(chunks, memory.read(r)), memory.final


def backward(call: Recurrence, chunks: Chunks, d_out: Tensor, d_final: Tensors, form: ModuleType = gated) -> Tensors:
    r, k, memory = _start(call, chunks, form)
    d = memory.gradients(r, chunked(chunks, d_out, r.shape[2], r.dtype), d_final[0])
    per_token = (unchunked(chunks, x) for x in (d.queries * call.scale, d.keys, d.values, d.log_decay))
    return *per_token, (d.own_keys * k).sum(dim=(0, 1, 3)), d.initial
