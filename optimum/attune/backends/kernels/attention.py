"""Turns a forward and a backward attention kernel into `torch.library` operations that compilers can cross."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import devices
from ..base import Backend, Passes
from .observers import unobserved
from .refusals import second_derivative_refusal
from .table import add_kernels, kernels_of

_SMALLEST_SCALE = 1e-30  # Much below this, a scale is 0 in float32.


class AttentionProblem(NamedTuple):
    """One call's arguments, checked and with no empty axis. Tensors may have any strides."""

    q: Tensor  # [B, Tq, H, D]
    k: Tensor  # [B, Tk, Hkv, D]
    v: Tensor  # [B, Tk, Hkv, Dv]
    sinks: Tensor | None  # [H]
    bias: Tensor | None  # [B or 1, H or 1, Tq or 1, Tk or 1]; its dtype's lowest value masks, as -inf does
    key_mask: Tensor | None  # bool [B, Tk]
    cu_seqlens: Tensor | None  # int32 or int64 [N + 1]
    seed: Tensor | None  # int64 [1], present with dropout; backward must rebuild the same mask from it
    causal: bool
    scale: float
    window: int | None
    softcap: float | None
    dropout: float


def with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores from a scale above 0, for kernels that mask, or take a row's maximum, before they scale."""
    if scale > _SMALLEST_SCALE:
        return q, scale
    return (-q, -scale) if scale < -_SMALLEST_SCALE else (q * scale, 1.0)


class Kernels(Protocol):
    """Attention on one backend; a module will do. They keep only the output and one number per row."""

    def forward(self, problem: AttentionProblem) -> tuple[Tensor, Tensor]:
        """Return `out` [B, Tq, H, Dv] and `lse` [B, H, Tq], both new and contiguous.

        `lse` is the natural log of the softmax denominator, the sink included, in float32 (float64 for float64
        inputs). A row with neither a key nor a sink gets a value at which exp(-inf - lse) is 0: +inf always
        does, and in a call without sinks, where only this backend's own backward reads it, so does any finite one.
        """

    def backward(
        self, problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the gradients of q, k, v and, if asked, bias: new, contiguous, in their input's shape and dtype."""


def attention_method(backend: str, kernels: Kernels | str) -> Callable[..., Tensor]:
    """The named backend's `attention`. A string is the name of the kernels' module."""
    add_kernels(backend, "attention", kernels)

    def attention(
        self: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool,
        scale: float,
        key_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        bias: Tensor | None,
        dropout: float,
    ) -> Tensor:
        # Drawn from torch's generator, so manual_seed, checkpointing and graph replay treat it as any dropout.
        seed = torch.randint(devices.integer_limit(q.device), (1,), device=q.device) if dropout else None
        problem = AttentionProblem(
            q, k, v, sinks, bias, key_mask, cu_seqlens, seed, causal, scale, window, softcap, dropout
        )
        if not unobserved(q, k, v):
            return _forward_op(backend, *problem)[0]
        if torch.is_grad_enabled():
            return _apply_directly(backend, problem, q, k, v, sinks, bias)
        return kernels_of(backend, "attention").forward(problem)[0]

    return attention


def passes_of(
    backend: str, causal: bool, scale: float, key_mask: Tensor | None, cu_seqlens: Tensor | None, window: int | None
) -> Passes:
    """Those of an unobserved call, for kernels that autocast does not touch."""
    kernels, options = kernels_of(backend, "attention"), (None, causal, scale, window, None, 0.0)

    def forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        out, lse = kernels.forward(AttentionProblem(q, k, v, None, None, key_mask, cu_seqlens, *options))
        return out, (out, lse, q, k, v, key_mask, cu_seqlens)

    def backward(d_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *masks: Any) -> Any:
        problem = AttentionProblem._make((q, k, v, None, None, *masks, *options))
        return _kernel_gradients(backend, problem, out, lse, d_out, False)[:3]

    return Passes(forward, backward)


_TENSOR_FIELDS = 8
_PROBLEM_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? bias, Tensor? key_mask, Tensor? cu_seqlens, Tensor? seed, "
    "bool causal, float scale, SymInt? window, float? softcap, float dropout"
)
torch.library.define("attune::attention_forward", f"(str backend, {_PROBLEM_SCHEMA}) -> (Tensor, Tensor)")
torch.library.define(
    "attune::attention_backward",
    f"(str backend, Tensor out, Tensor lse, Tensor d_out, bool needs_d_bias, {_PROBLEM_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
_forward_op = torch.ops.attune.attention_forward.default
_backward_op = torch.ops.attune.attention_backward.default


@torch.library.impl("attune::attention_forward", "default")
def _forward(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    return kernels_of(backend, "attention").forward(AttentionProblem(*fields))


@torch.library.register_fake("attune::attention_forward")
def _forward_shapes(backend: str, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, q_len, heads, _ = q.shape
    lse_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(batch, q_len, heads, v.shape[3]), q.new_empty(batch, heads, q_len, dtype=lse_dtype)


@torch.library.impl("attune::attention_backward", "default")
def _backward(
    backend: str, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool, *fields: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    problem = AttentionProblem(*fields)
    d_q, d_k, d_v, d_bias = kernels_of(backend, "attention").backward(problem, out, lse, d_out, needs_d_bias)
    return d_q, d_k, d_v, out.new_empty(0) if d_bias is None else d_bias


@torch.library.register_fake("attune::attention_backward")
def _backward_shapes(
    backend: str, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool, *fields: Any
) -> tuple[Tensor, ...]:
    q, k, v, _, bias = fields[:5]
    return *(x.new_empty(x.shape) for x in (q, k, v)), bias.new_empty(bias.shape) if needs_d_bias else out.new_empty(0)


def _save(ctx: Any, backend: str, fields: Sequence[Any], out: Tensor, lse: Tensor) -> None:
    ctx.backend = backend
    ctx.options = fields[_TENSOR_FIELDS:]
    ctx.save_for_backward(out, lse, *fields[:_TENSOR_FIELDS])


def _gradients(ctx: Any, d_out: Tensor, needs_d_sinks: bool, needs_d_bias: bool) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, sinks and bias."""
    out, lse, *tensors = ctx.saved_tensors
    problem = AttentionProblem(*tensors, *ctx.options)
    d_q, d_k, d_v, d_bias = _kernel_gradients(ctx.backend, problem, out, lse, d_out, needs_d_bias)
    d_sinks = None
    if needs_d_sinks and problem.sinks is not None:
        d_sinks = -row_shift_gradient(problem.sinks, out, lse, d_out).sum(dim=(0, 2)).to(problem.sinks.dtype)
    return d_q, d_k, d_v, d_sinks, d_bias if needs_d_bias else None


def _kernel_gradients(
    backend: str, problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
) -> tuple[Any, ...]:
    if unobserved(d_out, out) and not torch.is_grad_enabled():
        return kernels_of(backend, "attention").backward(problem, out, lse, d_out, needs_d_bias)
    return _backward_op(backend, out, lse, d_out, needs_d_bias, *problem)


def row_shift_gradient(sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor) -> Tensor:
    """[B, H, Tq]: the gradient of raising all of a row's scores against its sink, a key whose value is zero."""
    sink_weight = torch.exp(sinks.to(lse.dtype)[:, None] - lse)
    return sink_weight * (out.to(lse.dtype) * d_out).sum(dim=-1).transpose(1, 2)


class _DirectAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, problem: AttentionProblem, *differentiable: Tensor | None) -> Tensor:
        out, lse = kernels_of(backend, "attention").forward(problem)
        _save(ctx, backend, problem, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, d_out, *ctx.needs_input_grad[5:])


# `Function.apply` without its Python half, which only serves the transforms that `reasons` rules out.
_apply_directly = super(torch.autograd.Function, _DirectAttention).apply


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, inputs[0], inputs[1:], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients_of_op(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    found = () if d_out is None else (None, *_gradients(ctx, d_out, *ctx.needs_input_grad[4:6]))
    return found + (None,) * (len(ctx.needs_input_grad) - len(found))


_refuse_second_derivative = second_derivative_refusal("attention's kernels", "backend='reference'")
torch.library.register_autograd("attune::attention_forward", _gradients_of_op, setup_context=_save_for_op)
torch.library.register_autograd("attune::attention_backward", _refuse_second_derivative)
