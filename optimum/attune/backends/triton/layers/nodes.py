"""A training layer as two autograd nodes, one on each side of its attention.

As separate operations a layer is some fifty nodes, and the host takes longer over them than the card over the products.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear

from .... import _compat
from ...kernels.observers import unobserved
from .operations import OPERATIONS, Gradients, Kernels, launchers, refuse_second_derivative

Norm = tuple[float, bool]  # eps, and whether the scale is 1 + weight


class _Opening(Function):
    """From `x` [B, T, C] to queries, keys and values [B, H, T, D], and `x` again for the residual."""

    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, cos: Tensor, sin: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        scale, w_q, w_k, w_v, b_q, b_k, b_v, q_scale, k_scale = parameters
        run, (batch, tokens, width), dim = launchers(), x.shape, cos.shape[2]
        normed = run.norm(x, scale, None, *norm)[0].view(-1, width)
        q, k, v = linear(normed, w_q, b_q), linear(normed, w_k, b_k), linear(normed, w_v, b_v)
        raw_q = raw_k = None
        if q_scale is not None:
            raw_q, raw_k = q.view(-1, dim), k.view(-1, dim)
            q, k = run.norm(raw_q, q_scale, None, *norm)[0], run.norm(raw_k, k_scale, None, *norm)[0]
        ctx.norm = norm
        ctx.save_for_backward(x, cos, sin, normed, raw_q, raw_k, *parameters)
        q, k, v = [it.view(batch, tokens, -1, dim).transpose(1, 2) for it in (q, k, v)]
        return *run.rotary(q, k, cos, sin, x.dtype, x.dtype, False), v, x

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> Gradients:
        return None, *_differentiated(_opening_gradients, ctx, d_results)


def _opening_gradients(run: Kernels, ctx: Any, saved: Sequence[Any], d_results: Sequence[Tensor]) -> Gradients:
    x, cos, sin, normed, raw_q, raw_k, scale, w_q, w_k, w_v, b_q, _, _, q_scale, k_scale = saved
    d_q, d_k, d_v, d_x = d_results
    d_q, d_k = run.rotary(d_q, d_k, cos, sin, x.dtype, x.dtype, True)
    d_heads = [it.transpose(1, 2).reshape(len(normed), -1) for it in (d_q, d_k, d_v)]
    d_head_scales: list[Tensor | None] = [None, None]
    if q_scale is not None:
        for index, (raw, head_scale) in enumerate(((raw_q, q_scale), (raw_k, k_scale))):
            d_raw, d_head_scales[index] = run.norm_backward(raw, head_scale, d_heads[index], None, *ctx.norm, True)
            d_heads[index] = d_raw.view_as(d_heads[index])
    d_normed, d_weights = _projection_gradients(normed, (w_q, w_k, w_v), d_heads)
    d_biases = [None if b_q is None else it.sum(0) for it in d_heads]
    d_x, d_scale = run.norm_backward(x, scale, d_normed, d_x, *ctx.norm, True)
    return d_x, None, None, d_scale, *d_weights, *d_biases, *d_head_scales


class _Closing(Function):
    """From the attention's result [B, T, H, D] and the residual [B, T, C] to the layer's output."""

    @staticmethod
    def forward(ctx: Any, norm: Norm, activation: str, attended: Tensor, x: Tensor, *parameters: Any) -> Tensor:
        scale, w_out, w_gate, w_up, w_down, attention_scale, mlp_scale = parameters
        run, (batch, tokens, _) = launchers(), x.shape
        branch = linear(attended.reshape(batch * tokens, -1), w_out)
        raw_attention = raw_mlp = None
        if attention_scale is not None:
            raw_attention, branch = branch, run.norm(branch, attention_scale, None, *norm)[0]
        normed, stream = run.norm(branch, scale, x, *norm)
        gate, up = linear(normed, w_gate), linear(normed, w_up)
        branch = linear(run.glu(gate, up, activation), w_down)
        if mlp_scale is not None:
            raw_mlp, branch = branch, run.norm(branch, mlp_scale, None, *norm)[0]
        ctx.norm, ctx.activation = norm, activation
        ctx.save_for_backward(attended, stream, normed, gate, up, raw_attention, raw_mlp, *parameters)
        # Detached, since autograd would forbid the caller to edit a view in place.
        return branch.add_(stream).view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        return None, None, *_differentiated(_closing_gradients, ctx, (d_out,))


def _closing_gradients(run: Kernels, ctx: Any, saved: Sequence[Any], d_results: Sequence[Tensor]) -> Gradients:
    attended, stream, normed, gate, up, raw_attention, raw_mlp, *parameters = saved
    scale, w_out, w_gate, w_up, w_down, attention_scale, mlp_scale = parameters
    d_branch = d_out = d_results[0].reshape(stream.shape)
    d_attention_scale = d_mlp_scale = None
    if mlp_scale is not None:
        d_branch, d_mlp_scale = run.norm_backward(raw_mlp, mlp_scale, d_out, None, *ctx.norm, True)
    *d_inner, hidden = run.glu_backward_and_result(gate, up, d_branch.mm(w_down), ctx.activation)
    d_down = d_branch.t().mm(hidden)
    del hidden  # Each of these three is as large as `gate`.
    d_normed, d_weights = _projection_gradients(normed, (w_gate, w_up), d_inner)
    del d_inner
    d_stream, d_scale = run.norm_backward(stream, scale, d_normed, d_out, *ctx.norm, True)
    d_branch = d_stream
    if attention_scale is not None:
        d_branch, d_attention_scale = run.norm_backward(raw_attention, attention_scale, d_stream, None, *ctx.norm, True)
    d_attended, (d_w_out,) = _projection_gradients(attended.reshape(len(stream), -1), (w_out,), (d_branch,))
    d_inputs = d_attended.view(attended.shape), d_stream.view(d_results[0].shape)
    return *d_inputs, d_scale, d_w_out, *d_weights, d_down, d_attention_scale, d_mlp_scale


def _projection_gradients(
    x: Tensor, weights: Sequence[Tensor], d_results: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """For projections of one input. Its gradient is summed inside the products."""
    d_x = d_results[0].mm(weights[0])
    for d_result, weight in zip(d_results[1:], weights[1:], strict=True):
        d_x.addmm_(d_result, weight)
    return d_x, [d_result.t().mm(x) for d_result in d_results]


def _differentiated(gradients: Callable[..., Gradients], ctx: Any, d_results: Sequence[Tensor]) -> Gradients:
    saved = ctx.saved_tensors
    run = launchers() if unobserved(*d_results) else OPERATIONS
    with _compat.DisableAutocast():
        if not torch.is_grad_enabled():
            return gradients(run, ctx, saved, d_results)
        return _Last.apply(lambda: gradients(run, ctx, saved, d_results), *d_results, *saved)


class _Last(Function):
    """Gradients that refuse to be differentiated: most of what the nodes save is outside the graph."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return gradients()

    backward = staticmethod(refuse_second_derivative)  # type: ignore[assignment]


class LayerNodes:
    """For plain tensors of one dtype, with weights that all train. `ops._fusing.layer_backend` checks that."""

    open_layer = staticmethod(super(Function, _Opening).apply)
    close_layer = staticmethod(super(Function, _Closing).apply)
