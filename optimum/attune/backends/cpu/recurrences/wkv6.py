"""wkv6 as one pass of gated linear attention."""

from torch import Tensor

from ...recurrence_kernels import Recurrence, Tensors
from . import steps
from .gated import Memory, like_inputs


def _memory(call: Recurrence) -> Memory:
    _, k, v, w, u = call.inputs
    return Memory(call, k, v, w, call.state[0].mT if call.state else None, call.scale, u)


def empty_kept(call: Recurrence) -> Tensors:
    return ()


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    if steps.is_decoding(call):
        return steps.run(call)
    r = call.inputs[0]
    out, final = _memory(call).read(r)
    return out.to(r.dtype), (final.mT.contiguous(),) if call.output_final_state else (), ()


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    d = _memory(call).gradients(call.inputs[0], d_out, d_final[0].mT if d_final else None)
    return like_inputs(call, d.queries, d.keys, d.values, d.log_decay, d.bonus, d.initial.mT)
