"""gsa as two passes of gated linear attention over the slots, with a softmax between them."""

from types import ModuleType

from torch import Tensor

from ...kernels.recurrence import Recurrence, Tensors
from . import gated
from .chunks import Chunks
from .gated import Memory, chunked, unchunked

CHUNK = 64
HEAD_AXES = (2, 2, 2, 2, 2)


def _start(call: Recurrence, chunks: Chunks, form: ModuleType) -> tuple[Tensor, Tensor, Memory, Memory]:
    """`form` has the classes of `gated`."""
    initial_keys, initial_values = call.state
    q, k, v, s, g = (chunked(chunks, x, initial_keys.shape[1], initial_keys.dtype) for x in call.inputs)
    q, decays = q * call.scale, form.Decays(g)
    keys, values = form.Memory(chunks, decays, s, k, initial_keys.mT), form.Memory(chunks, decays, s, v, initial_values)
    return q, keys.match(q).softmax(dim=-1), keys, values


def forward(call: Recurrence, chunks: Chunks, form: ModuleType = gated) -> Tensors:
    _, weights, keys, values = _start(call, chunks, form)
    return unchunked(chunks, values.read(weights)), keys.final.mT, values.final


def backward(call: Recurrence, chunks: Chunks, d_out: Tensor, d_final: Tensors, form: ModuleType = gated) -> Tensors:
    q, weights, keys, values = _start(call, chunks, form)
    second = values.gradients(weights, chunked(chunks, d_out, q.shape[2], q.dtype), d_final[1])
    d_scores = weights * (second.queries - (weights * second.queries).sum(dim=-1, keepdim=True))
    first = keys.gradients(d_scores, q, d_final[0].mT)
    d_q, d_s, d_g = keys.read(d_scores) * call.scale, first.keys + second.keys, first.log_decay + second.log_decay
    per_token = (unchunked(chunks, x) for x in (d_q, first.values, second.values, d_s, d_g))
    return *per_token, first.initial.mT, second.initial
