"""A gated delta layer, in the project's operations. Its states stay in transformers' own cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops._delta_step import DeltaStep, delta_step, gates
from ...ops._fusing import fusing_backend
from ...ops._gated_delta_rule import gated_delta_rule
from ...ops._gated_norm import gated_norm
from ...ops._short_convolution import short_convolution
from .projections import PROJECTIONS, Projected
from .sequences import Sequences


class Plan(NamedTuple):
    projections: str
    largest_beta: float
    eps: float | None = None  # None for a norm that runs as it is
    activation: str = ""  # of the norm's gate


class Backends(NamedTuple):
    rule: str
    fuses: bool  # whether a backend may take the parts around the rule
    request: str | None = None  # the one that was asked for

    def fusing(self, operation: str, x: Tensor, weight: Tensor) -> str | None:
        return fusing_backend(operation, self.request, x, weight) if self.fuses else None


def run_layer(layer: Any, plan: Plan, backends: Backends, hidden: Tensor, cache: Any, sequences: Sequences) -> Tensor:
    projections, children = PROJECTIONS[plan.projections], layer._modules
    if sequences.real is not None:
        hidden = (hidden * sequences.real.to(hidden.device)[:, :, None]).to(hidden.dtype)
    projected = projections.arrange(layer, *[children[name](hidden) for name in projections.inputs])
    norm, out = children[projections.norm], None
    if hidden.shape[1] == 1 and plan.eps is not None and has_past(layer, cache):
        out = _decoded(layer, plan, backends, projected, norm.weight, cache)
    if out is None:
        x, a, b = map(sequences.whole, (projected.x, projected.a, projected.b))
        out = sequences.as_given(_mixed(layer, plan, backends, x, a, b, cache, sequences.cu_seqlens))
        if plan.eps is not None and (name := backends.fusing("gated_norm", out, norm.weight)):
            z = projected.z.reshape(out.shape)
            out = gated_norm(out, z, norm.weight, eps=plan.eps, activation=plan.activation, backend=name).flatten(2)
        else:
            rows = out.flatten(0, 2)
            out = norm(rows, projected.z.reshape(rows.shape)).reshape(projected.z.shape)
    return children[projections.out](out)


def has_past(layer: Any, cache: Any) -> bool:
    return cache is not None and cache.layers[layer.layer_idx].has_previous_state[0]


def _decoded(
    layer: Any, plan: Plan, backends: Backends, projected: Projected, norm: Tensor, cache: Any
) -> Tensor | None:
    """One launch, which reads nothing on the host and advances the cache's tensors in place."""
    kept = cache.layers[layer.layer_idx]
    window, state = kept.conv_states[0], kept.recurrent_states[0]
    if (name := backends.fusing("delta_step", projected.x, norm)) is None or plan.eps is None:
        return None
    step = DeltaStep(*projected, layer.conv1d.weight[:, 0], layer.A_log, layer.dt_bias, norm, window, state)
    out = delta_step(step, largest_beta=plan.largest_beta, eps=plan.eps, activation=plan.activation, backend=name)
    if out is not None and hasattr(kept, "increase_count"):
        kept.increase_count(0)
    return out


def _mixed(
    layer: Any, plan: Plan, backends: Backends, x: Tensor, a: Tensor, b: Tensor, cache: Any, cu_seqlens: Tensor | None
) -> Tensor:
    """The convolution and the rule: `[B, T, Hv, V]`. A cache that has a past comes without `cu_seqlens`."""
    (batch, tokens, _), weight = x.shape, layer.conv1d.weight.squeeze(1)
    state = cache.layers[layer.layer_idx].recurrent_states[0] if has_past(layer, cache) else None
    remembered = x
    if cu_seqlens is not None:
        cu_seqlens = cu_seqlens.to(x.device)
        if cache is not None:
            last, remembered = _last_documents(x, cu_seqlens)
        x, a, b = (it.reshape(1, batch * tokens, -1) for it in (x, a, b))
    if cache is not None:
        seen = cache.update_conv_state(remembered.mT, layer.layer_idx, conv_kernel_size=weight.shape[1])
        x = x if state is None else seen.mT

    dims = (layer.head_k_dim, layer.head_k_dim, layer.head_v_dim)
    widths = (layer.num_k_heads * dims[0], layer.num_k_heads * dims[1], layer.num_v_heads * dims[2])
    name = backends.fusing("short_convolution", x, weight) or "reference"
    parts = short_convolution(x, weight, widths=widths, cu_seqlens=cu_seqlens, backend=name)
    if state is not None:
        parts = tuple(it[:, -tokens:] for it in parts)
    q, k, v = (it.unflatten(2, (-1, dim)) for it, dim in zip(parts, dims, strict=True))
    out, final = gated_delta_rule(
        q, k, v, *gates(a, b, layer.A_log, layer.dt_bias, plan.largest_beta), initial_state=state,
        output_final_state=cache is not None, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens,
        backend=backends.rule,
    )  # fmt: skip
    if final is not None and state is not None and final.requires_grad:
        cache.layers[layer.layer_idx].recurrent_states[0] = final  # Autograd has saved the old one.
    elif final is not None:
        cache.update_recurrent_state(final if cu_seqlens is None else final.index_select(0, last), layer.layer_idx)
    return out if cu_seqlens is None or batch == 1 else out.view(batch, tokens, *out.shape[2:])


def _last_documents(x: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each row's last document, and `x` with zeros before that. A cache goes on from there."""
    batch, tokens, _ = x.shape
    places = torch.arange(batch * tokens, dtype=cu_seqlens.dtype, device=x.device).view(batch, tokens)
    last = (cu_seqlens <= places[:, -1:]).sum(dim=1) - 1
    return last, torch.where((places >= cu_seqlens.index_select(0, last)[:, None])[:, :, None], x, 0.0)
