"""gsa as two passes of gated linear attention over the slots, with a softmax between them whose weights are kept."""

import torch
from torch import Tensor

from ...recurrence_kernels import Recurrence, Tensors, state_dtype
from . import steps
from .gated import Memory, like_inputs


def _memories(call: Recurrence) -> tuple[Memory, Memory]:
    q, k, v, s, g = call.inputs
    s, g = (x.to(state_dtype(q.dtype)).contiguous() for x in (s, g))
    keys, values = (call.state[0], call.state[1].mT) if call.state else (None, None)
    return Memory(call, s, k, g, keys, call.scale), Memory(call, s, v, g, values)


def empty_kept(call: Recurrence) -> Tensors:
    q, slots = call.inputs[0], call.inputs[3].shape[3]
    return (q.new_empty(*q.shape[:3], slots, dtype=state_dtype(q.dtype)),)


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    if steps.is_decoding(call):
        return steps.run(call)
    q, (keys, values) = call.inputs[0], _memories(call)
    weights, final_keys = keys.match(q)
    weights = weights.softmax(dim=-1)
    out, final_values = values.read(weights)
    final = (final_keys.contiguous(), final_values.mT.contiguous()) if call.output_final_state else ()
    return out.to(q.dtype), final, (weights,) if call.trains else ()


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    (weights,), (keys, values) = kept, _memories(call)
    second = values.gradients(weights, d_out, d_final[1].mT if d_final else None)
    d_scores = torch._softmax_backward_data(second.queries, weights, -1, weights.dtype)
    first = keys.gradients(d_scores, call.inputs[0], d_final[0] if d_final else None, of_probes=True)
    d_s, d_g = first.keys.add_(second.keys), first.log_decay.add_(second.log_decay)
    return like_inputs(call, first.probes, first.values, second.values, d_s, d_g, first.initial, second.initial.mT)
