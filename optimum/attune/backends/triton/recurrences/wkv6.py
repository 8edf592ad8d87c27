"""wkv6 as gated linear attention: a = r, b = k, y = v, and x is the output's gradient."""

import torch
from torch import Tensor

from ...kernels.recurrence import Recurrence, Tensors
from ..launching import dense, launch
from .calls import is_step, only
from .gated import GatedAttention, empty_pairs, empty_patterns, empty_states, keeps_states, make_patterns
from .specs import step_spec
from .step_kernels import wkv6_step_kernel


def empty_kept(call: Recurrence) -> Tensors:
    _, k, v, _, _ = call.inputs
    return empty_patterns(call), empty_pairs(call), *([empty_states(call, k, v)] if keeps_states(k) else [])


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    r, k, v, w, u, *initial = map(dense, call.inputs + call.state)
    final = call.empty_state() if call.output_final_state else ()
    if is_step(call):
        batch, _, heads, key_dim = r.shape
        out, spec = call.empty_out(), step_spec(heads, 1, key_dim, v.shape[3], 64)
        tensors = (r, k, v, w, u, out, only(initial), only(final))
        launch(wkv6_step_kernel, batch * heads * spec.v_blocks, spec, tensors, call.scale)
        return out, final, ()
    attention = GatedAttention(call, make_patterns(call), k, v, w, only(initial), call.scale, bonus=u)
    states = attention.states(only(final))
    if not call.trains:
        return attention.by_x(r, states, None), final, ()
    kept = (attention.patterns, empty_pairs(call), *([states] if keeps_states(k) else []))
    return attention.by_x(r, states, kept[1]), final, kept


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    d_out, r, k, v, w, u, *initial = map(dense, (d_out, *call.inputs, *call.state))
    patterns, pairs, *kept_states = map(dense, kept)
    attention = GatedAttention(call, patterns, k, v, w, only(initial), call.scale, bonus=u)
    d_initial = call.empty_state() if initial else ()
    d_states = attention.d_states(r, d_out, only([dense(part) for part in d_final]), only(d_initial))
    states = kept_states[0] if kept_states else attention.states()
    d_r, d_k, d_w = r.new_empty(r.shape), k.new_empty(k.shape), w.new_empty(w.shape)
    d_u_shares = u.new_empty(attention.chunks, *u.shape, dtype=torch.float32)
    attention.by_gated(r, d_out, states, d_states, (d_r, d_k, d_w), d_bonus=d_u_shares)
    del states
    return d_r, d_k, attention.by_y(d_out, d_states, pairs), d_w, d_u_shares.sum(dim=0).to(u.dtype), *d_initial
