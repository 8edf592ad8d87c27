"""Launches the gated delta rule's kernels: two for each pass. `tiles.py` names the tensors."""

import torch
from torch import Tensor

from ....kernels.recurrence import Recurrence, Tensors
from ...launching import card, dense, launch, tf32_allowed
from ..calls import boundaries, is_step, kept_slots, only, slot_count
from .gradients_kernel import gradients_kernel
from .pairs_kernel import pairs_kernel
from .specs import Shape, Spec, chunk_size, spec_for
from .step_kernel import step_kernel
from .tiles import FACTOR_ROWS
from .walk_kernels import walk_back_kernel, walk_kernel


def empty_kept(call: Recurrence) -> Tensors:
    """The inverses, scores and factors; and if the call trains, the errors and the states."""
    _, k, v, _, _ = call.inputs
    half = k.dtype != torch.float32
    chunk = chunk_size(half, k.shape[3])
    lanes = (kept_slots(call, chunk), v.shape[2])
    factors = k.new_empty(*lanes, FACTOR_ROWS.value, chunk, dtype=torch.float32)
    pairs = (k.new_empty(*lanes, 1 + half, chunk, chunk), k.new_empty(*lanes, chunk, chunk), factors)
    return (*pairs, v.new_empty(v.shape), k.new_empty(*lanes, v.shape[3], k.shape[3])) if call.trains else pairs


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    q, k, v, g, beta, *initial = map(dense, call.inputs + call.state)
    out, final = v.new_empty(v.shape), call.empty_state() if call.output_final_state else ()
    shape, capability = _shape(call), card(q.device).capability
    if is_step(call):
        spec = spec_for("step", shape, capability)
        tensors = (q, k, v, g, beta, out, only(initial), only(final))
        launch(step_kernel, q.shape[0] * spec.value_heads * spec.v_blocks, spec, tensors, call.scale)
        return out, final, ()
    kept, cu_seqlens = empty_kept(call), boundaries(call)
    spec = spec_for("pairs", shape, capability)
    lanes = slot_count(call, spec.chunk) * spec.value_heads
    launch(pairs_kernel, lanes, spec, (q, k, g, beta, *kept[:3], cu_seqlens), call.sequences, q.shape[1], call.scale)
    walked = (q, k, v, *kept[:3], out, *(kept[3:] or (None, None)))
    _walk(walk_kernel, spec_for("walk", shape, capability), call, walked, only(initial), only(final))
    return out, final, kept if call.trains else ()


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    q, k, v, g, beta = call.inputs
    q, k, beta, d_out, inverses, scores, factors, errors, states = map(dense, (q, k, beta, d_out, *kept))
    shape, capability = _shape(call), card(q.device).capability
    d_v, d_states = v.new_empty(v.shape), torch.empty_like(states)
    d_initial = call.empty_state() if call.state else ()
    tensors = (q, k, d_out, inverses, scores, factors, d_v, d_states)
    edges = (dense(d_final[0]) if d_final else None, only(d_initial))
    _walk(walk_back_kernel, spec_for("walk_back", shape, capability), call, tensors, *edges)

    spec = spec_for("gradients", shape, capability)
    d_q, d_k = q.new_empty(*g.shape, spec.key_dim), k.new_empty(*g.shape, spec.key_dim)
    d_g, d_beta = g.new_empty(g.shape), beta.new_empty(g.shape)
    given, lanes = (q, k, beta, factors, errors, states, d_out, d_v, d_states), slot_count(call, spec.chunk)
    results = (d_q, d_k, d_g, d_beta, boundaries(call))
    launch(gradients_kernel, lanes * spec.value_heads, spec, given + results, call.sequences, q.shape[1], call.scale)
    if spec.group > 1:
        del tensors, given, d_states
        d_q, d_k = (x.unflatten(2, (spec.heads, spec.group)).sum(dim=3, dtype=x.dtype) for x in (d_q, d_k))
    return d_q, d_k, d_v, d_g, d_beta, *d_initial


def _shape(call: Recurrence) -> Shape:
    _, k, v, _, _ = call.inputs
    half = k.dtype != torch.float32
    precision = "tf32" if half or tf32_allowed() else "tf32x3"
    return Shape(k.shape[2], v.shape[2], k.shape[3], v.shape[3], half, precision, bool(call.flags))


def _walk(
    kernel: object, spec: Spec, call: Recurrence, tensors: tuple[Tensor | None, ...], first: Tensor | None,
    last: Tensor | None,
) -> None:  # fmt: skip
    """An absent state is told by a flag, so that one compiled kernel serves every call. The factors stand in."""
    edges = (tensors[5] if first is None else first, tensors[5] if last is None else last, boundaries(call))
    programs, tokens = call.sequences * spec.value_heads * spec.v_blocks, call.inputs[0].shape[1]
    launch(kernel, programs, spec, tensors + edges, tokens, int(first is not None), int(last is not None))
