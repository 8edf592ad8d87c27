"""gsa as two gated linear attentions with b = s, and a softmax between them.

The scores are the first's derivative by a, with x = q and y = k. The output is the second's by x, with a = the weights
and y = v. In the backward pass the scores' gradient is the first's a, and the output's gradient is the second's x.
"""

import torch
from torch import Tensor

from ...._compat import softmax_backward_data
from ...kernels.recurrence import Recurrence, Tensors
from ..launching import dense, launch
from .calls import is_step
from .gated import GatedAttention, empty_pairs, empty_patterns, empty_states, keeps_states, make_patterns
from .specs import MOST_STEP_SLOTS, step_spec
from .step_kernels import gsa_step_kernel

_ABSENT = (None, None)


def empty_kept(call: Recurrence) -> Tensors:
    """The patterns, the slots' weights, the second attention's pairs, and perhaps the states of both."""
    q, k, v, s, _ = call.inputs
    weights = q.new_empty(*q.shape[:3], s.shape[3])
    states = (empty_states(call, s, k), empty_states(call, s, v)) if keeps_states(s) else ()
    return empty_patterns(call), weights, empty_pairs(call), *states


def _attentions(call: Recurrence, patterns: Tensor) -> tuple[GatedAttention, GatedAttention]:
    k, v, s, g, *initial = map(dense, call.inputs[1:] + call.state)
    s = s.to(patterns.dtype)
    keys, values = initial or _ABSENT
    over_keys = GatedAttention(call, patterns, s, k, g, keys, call.scale, swapped=True)
    return over_keys, GatedAttention(call, patterns, s, v, g, values, 1.0)


def forward(call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
    final = call.empty_state() if call.output_final_state else ()
    if is_step(call) and call.inputs[3].shape[3] <= MOST_STEP_SLOTS:
        return _step(call, final), final, ()
    patterns = make_patterns(call)
    over_keys, over_values = _attentions(call, patterns)
    final_keys, final_values = final or _ABSENT
    keys = over_keys.states(final_keys)
    weights = over_keys.by_a(dense(call.inputs[0]), keys)
    if not over_keys.shape.softmax:
        weights = weights.softmax(dim=-1).to(patterns.dtype)
    kept_keys = (keys,) if call.trains and keeps_states(over_keys.b) else ()
    del keys
    values = over_values.states(final_values)
    pairs = empty_pairs(call) if call.trains else None
    out = over_values.by_x(weights, values, pairs)
    return out, final, () if pairs is None else (patterns, weights, pairs, *kept_keys, *([values] if kept_keys else []))


def _step(call: Recurrence, final: Tensors) -> Tensor:
    q, k, v, s, g, *initial = map(dense, call.inputs + call.state)
    (batch, _, heads, key_dim), (_, _, kv_heads, slots) = q.shape, s.shape
    out, spec = call.empty_out(), step_spec(kv_heads, heads // kv_heads, key_dim, v.shape[3], slots)
    tensors = (q, k, v, s, g, out, *(initial or _ABSENT), *(final or _ABSENT))
    launch(gsa_step_kernel, batch * heads, spec, tensors, call.scale)
    return out


def backward(call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
    q, d_out, patterns, weights, pairs, *kept_states = map(dense, (call.inputs[0], d_out, *kept))
    over_keys, over_values = _attentions(call, patterns)
    s, g = call.inputs[3:]
    d_final_keys, d_final_values = tuple(map(dense, d_final)) or _ABSENT
    d_initial = call.empty_state() if call.state else ()
    d_initial_keys, d_initial_values = d_initial or _ABSENT

    d_states = over_values.d_states(weights, d_out, d_final_values, d_initial_values)
    states = kept_states[1] if kept_states else over_values.states()
    fused = over_values.shape.softmax
    d_scores = weights.new_empty(weights.shape, dtype=weights.dtype if fused else torch.float32)
    shares = (s.new_empty(s.shape, dtype=torch.float32), g.new_empty(g.shape, dtype=torch.float32))
    over_values.by_gated(weights, d_out, states, d_states, (d_scores, *shares))
    d_v = over_values.by_y(d_out, d_states, pairs)
    del states, d_states  # Each is at least as large as v.
    if not fused:
        exact = torch.nn.functional.normalize(weights.float(), p=1, dim=-1)  # Rounded, they do not add up to 1.
        d_scores = softmax_backward_data(d_scores, exact, -1, torch.float32).to(weights.dtype)

    d_states = over_keys.d_states(d_scores, q, d_final_keys, d_initial_keys)
    states = kept_states[0] if kept_states else over_keys.states()
    d_s, d_g = s.new_empty(s.shape), g.new_empty(g.shape)
    over_keys.by_gated(d_scores, q, states, d_states, (None, d_s, d_g), shares)
    del shares
    pairs = empty_pairs(call)
    d_q = over_keys.by_x(d_scores, states, pairs)
    del states, d_scores
    return d_q, over_keys.by_y(q, d_states, pairs), d_v, d_s, d_g, *d_initial
