"""The layer kernels under autograd: called directly, or as `torch.library` operations where something looks on."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear

from ...._compat import saving_is_hooked
from ...base import RotaryStyle
from ...kernels.observers import unobserved
from ...kernels.refusals import second_derivative_refusal
from . import results

Gradients = tuple[Tensor | None, ...]


refuse_second_derivative = second_derivative_refusal("the fused layer kernels", "fuse_layers=False")


def _define(module: str, name: str, schema: str, shapes: Callable[..., Any]) -> Any:
    qualified = f"attune::{module}_{name}"
    torch.library.define(qualified, schema)
    field = module if name == "forward" else f"{module}_{name}"
    torch.library.impl(qualified, "default", lambda *arguments: getattr(launchers(), field)(*arguments))
    torch.library.register_fake(qualified, shapes)
    if name == "backward":
        torch.library.register_autograd(qualified, refuse_second_derivative)
    return getattr(torch.ops.attune, f"{module}_{name}").default


_NORM = "float eps, str kind"
_norm_op = _define(
    "norm",
    "forward",
    f"(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, {_NORM}, bool wide) -> Tensor[]",
    results.empty_norm,
)
_norm_backward_op = _define(
    "norm",
    "backward",
    f"(Tensor stream, Tensor weight, Tensor d_out, Tensor? d_stream, {_NORM}, int sums) -> Tensor[]",
    results.empty_norm_gradients,
)
_rotary_op = _define(
    "rotary",
    "forward",
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, ScalarType q_dtype, ScalarType k_dtype, bool transposed, "
    "bool interleaved, str tables, int token_axis) -> (Tensor, Tensor)",
    results.empty_rotary,
)
_glu_op = _define(
    "glu", "forward", "(Tensor gate, Tensor? up, str activation, bool gated) -> Tensor", results.empty_glu
)
_glu_backward_op = _define(
    "glu",
    "backward",
    "(Tensor gate, Tensor? up, Tensor d_out, str activation, bool gated) -> Tensor[]",
    results.empty_glu_gradients,
)


class Kernels(NamedTuple):
    """One way to call the kernels."""

    norm: Callable[..., Any]
    norm_backward: Callable[..., Any]
    rotary: Callable[..., Any]
    glu: Callable[..., Any]
    glu_backward: Callable[..., Any]
    glu_backward_and_result: Callable[..., Any]  # The gradients, then the forward's result. It consumes `d_out`.
    glu_backward_in_place: Callable[..., Any]  # As `glu_backward`, but it may consume `d_out`.
    bias_gradient: Callable[[Tensor], Tensor] = functools.partial(torch.sum, dim=0)


def _launch_glu_backward_and_result(gate: Tensor, up: Tensor | None, d_out: Tensor, *options: Any) -> list[Tensor]:
    return [*launchers().glu_backward(gate, up, d_out, *options, out=d_out), d_out]


def _glu_backward_and_result(gate: Tensor, up: Tensor | None, d_out: Tensor, *options: Any) -> list[Tensor]:
    return [*_glu_backward_op(gate, up, d_out, *options), _glu_op(gate, up, *options).view_as(d_out)]


OPERATIONS = Kernels(
    _norm_op, _norm_backward_op, _rotary_op, _glu_op, _glu_backward_op, _glu_backward_and_result, _glu_backward_op
)


@functools.cache
def launchers() -> Kernels:
    from . import glu, norm, rotary, sums

    return Kernels(
        norm.forward,
        norm.backward,
        rotary.forward,
        glu.forward,
        glu.backward,
        _launch_glu_backward_and_result,
        glu.backward_in_place,
        sums.bias_gradient,
    )


def _for_backward(*tensors: Tensor) -> Kernels:
    return launchers() if not torch.is_grad_enabled() and unobserved(*tensors) else OPERATIONS


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    x, weight, _, residual, *ctx.options, _ = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)
    ctx.set_materialize_grads(False)


def _norm_gradients(ctx: Any, d_results: Sequence[Tensor | None]) -> Gradients:
    d_out, d_stream = d_results[0], d_results[1] if len(d_results) > 1 else None
    needs_d_x, needs_d_weight, needs_d_bias, needs_d_residual = ctx.needs_input_grad[:4]
    d_weight = d_bias = None
    if d_out is not None:
        (stream, weight), sums = ctx.saved_tensors, 2 if needs_d_bias else int(needs_d_weight)
        found = _for_backward(stream, d_out).norm_backward(stream, weight, d_out, d_stream, *ctx.options, sums)
        d_stream, d_weight, d_bias = (
            found[0],
            found[1][0] if needs_d_weight else None,
            found[1][1] if needs_d_bias else None,
        )
    return d_stream if needs_d_x else None, d_weight, d_bias, d_stream if needs_d_residual else None, None, None, None


class _Norm(Function):
    """Without a residual, `x` itself is handed on, so that the kernel also adds the gradient that comes around."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        found = launchers().norm(*inputs)
        _save_norm(ctx, inputs, found)
        return found[0], found[1] if len(found) > 1 else inputs[0]

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Gradients:
        return _norm_gradients(ctx, d_results)


def _save_rotary(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    q, k, cos, sin, _, _, transposed, *style = inputs
    ctx.options = q.dtype, k.dtype, not transposed, *style
    ctx.save_for_backward(cos, sin)


def _rotary_gradients(ctx: Any, d_q: Tensor, d_k: Tensor) -> Gradients:
    return *_for_backward(d_q, d_k).rotary(d_q, d_k, *ctx.saved_tensors, *ctx.options), *[None] * 8


class _Rotary(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save_rotary(ctx, inputs, None)
        return launchers().rotary(*inputs)

    backward = staticmethod(_rotary_gradients)  # type: ignore[assignment]


def _save_glu(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    gate, up, *ctx.options = inputs
    ctx.save_for_backward(gate, up)


def _glu_gradients(ctx: Any, d_out: Tensor) -> Gradients:
    gate, up = ctx.saved_tensors
    found = _for_backward(gate, d_out).glu_backward(gate, up, d_out, *ctx.options)
    return found[0], None if up is None else found[1], None, None


class _Glu(Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save_glu(ctx, inputs, None)
        return launchers().glu(*inputs)

    backward = staticmethod(_glu_gradients)  # type: ignore[assignment]


class _ProjectedGlu(Function):
    """With the projection inside, its input need not be kept: the backward kernel computes it again in passing."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, down: Tensor, *options: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(gate, up, down)
        # `linear` may return a view, which autograd would forbid the caller to edit in place.
        return linear(launchers().glu(gate, up, *options), down).detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        gate, up, down = ctx.saved_tensors
        d_out = d_out.reshape(-1, down.shape[0])
        d_hidden = d_out @ down
        *found, hidden = _for_backward(gate, d_hidden).glu_backward_and_result(gate, up, d_hidden, *ctx.options)
        return found[0], None if up is None else found[1], d_out.T @ hidden, None, None


torch.library.register_autograd("attune::norm_forward", _norm_gradients, setup_context=_save_norm)
torch.library.register_autograd("attune::rotary_forward", _rotary_gradients, setup_context=_save_rotary)
torch.library.register_autograd("attune::glu_forward", _glu_gradients, setup_context=_save_glu)
# `Function.apply` without its Python half, which only serves the transforms that `reasons` rules out.
_apply_norm = super(Function, _Norm).apply
_apply_rotary = super(Function, _Rotary).apply
_apply_glu = super(Function, _Glu).apply
_apply_projected_glu = super(Function, _ProjectedGlu).apply


def _norm(x: Tensor, weight: Tensor, bias: Any, residual: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    if not unobserved(x, weight):
        found = _norm_op(x, weight, bias, residual, *options)
    elif torch.is_grad_enabled():
        return _apply_norm(x, weight, bias, residual, *options)
    else:
        found = launchers().norm(x, weight, bias, residual, *options)
    return found[0], x if residual is None else found[1]


class LayerKernels:
    def rms_norm(
        self, x: Tensor, weight: Tensor, residual: Tensor | None, *, eps: float, unit_offset: bool, rounds_once: bool
    ) -> tuple[Tensor, Tensor]:
        return _norm(
            x, weight, None, residual, eps, "offset" if unit_offset else "once" if rounds_once else "rms", False
        )

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *, eps: float, wide: bool
    ) -> tuple[Tensor, Tensor]:
        return _norm(x, weight, bias, residual, eps, "layer", wide)

    def rotary(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, style: RotaryStyle) -> tuple[Tensor, Tensor]:
        dtypes = (x.dtype if style.keeps_dtype else results.promoted(x.dtype, cos.dtype) for x in (q, k))
        inputs = (q, k, cos, sin, *dtypes, False, *style[:2], 2)
        if not unobserved(q, k):
            return _rotary_op(*inputs)
        return (_apply_rotary if torch.is_grad_enabled() else launchers().rotary)(*inputs)

    def glu(self, gate: Tensor, up: Tensor | None, down: Tensor | None, *, activation: str, gated: bool) -> Tensor:
        if not unobserved(gate):
            hidden = _glu_op(gate, up, activation, gated)
        elif not torch.is_grad_enabled():
            hidden = launchers().glu(gate, up, activation, gated)
        elif down is not None and down.requires_grad and not saving_is_hooked():
            # A checkpoint keeps nothing anyway, and skips a layer's last product if it stands apart.
            return _apply_projected_glu(gate, up, down, activation, gated)
        else:
            hidden = _apply_glu(gate, up, activation, gated)
        return hidden if down is None else linear(hidden, down)
