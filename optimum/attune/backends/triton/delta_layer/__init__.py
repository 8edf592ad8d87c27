"""The parts around the gated delta rule under autograd: called directly, or as `torch.library` operations."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.observers import unobserved
from ..layers.operations import refuse_second_derivative

Shapes = Callable[..., list[Tensor]]


@functools.cache
def _launchers(module: str) -> Any:
    return importlib.import_module(f"{__name__}.{module}")


def _differentiable(module: str, schema: str, tensors: int, leaves: int, shapes: Shapes) -> Callable[..., Any]:
    """The module's `forward(*arguments)` and `backward(d_results, *arguments)` as one function. Both return lists.

    The first arguments are `tensors`, and the first of those are the `leaves` that get a gradient.
    """
    forward, backward = f"attune::{module}_forward", f"attune::{module}_backward"
    torch.library.define(forward, f"({schema}) -> Tensor[]")
    torch.library.define(backward, f"(Tensor[] d_results, {schema}) -> Tensor[]")
    torch.library.impl(forward, "default", lambda *arguments: _launchers(module).forward(*arguments))
    torch.library.impl(backward, "default", lambda *arguments: _launchers(module).backward(*arguments))
    torch.library.register_fake(forward, shapes)
    torch.library.register_fake(backward, lambda _, *arguments: [x.new_empty(x.shape) for x in arguments[:leaves]])
    forward_op, backward_op = (getattr(torch.ops.attune, f"{module}_{it}").default for it in ("forward", "backward"))

    def save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = inputs[tensors:]

    def gradients(ctx: Any, d_results: list[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.options)
        is_direct = not torch.is_grad_enabled() and unobserved(*d_results, *arguments[:leaves])
        found = (_launchers(module).backward if is_direct else backward_op)(d_results, *arguments)
        return *found, *[None] * (len(arguments) - leaves)

    class Direct(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
            save(ctx, arguments, None)
            return tuple(_launchers(module).forward(*arguments))

        @staticmethod
        def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
            return gradients(ctx, list(d_results))

    torch.library.register_autograd(forward, gradients, setup_context=save)
    torch.library.register_autograd(backward, refuse_second_derivative)
    apply_directly = super(torch.autograd.Function, Direct).apply

    def call(*arguments: Any) -> Any:
        if not unobserved(*arguments[:leaves]):
            return forward_op(*arguments)
        return (apply_directly if torch.is_grad_enabled() else _launchers(module).forward)(*arguments)

    return call


_convolution = _differentiable(
    "short_convolution",
    "Tensor x, Tensor weight, Tensor? cu_seqlens, int first, int second, int third",
    tensors=3,
    leaves=2,
    shapes=lambda x, weight, cu_seqlens, *widths: [x.new_empty(*x.shape[:2], width) for width in widths],
)
_norm = _differentiable(
    "gated_norm",
    "Tensor x, Tensor gate, Tensor weight, float eps, str activation",
    tensors=3,
    leaves=3,
    shapes=lambda x, *others: [x.new_empty(x.shape)],
)
torch.library.define(
    "attune::delta_step",
    "(Tensor x, Tensor z, Tensor a, Tensor b, Tensor convolution, Tensor log_rate, Tensor bias, Tensor norm, "
    "Tensor(a!) window, Tensor(b!) state, float largest_beta, float eps, str activation) -> Tensor",
)
torch.library.impl("attune::delta_step", "default", lambda *arguments: _launchers("step").advance_layer(*arguments))
torch.library.register_fake("attune::delta_step", lambda x, z, *others: x.new_empty(z.shape))


class DeltaLayerKernels:
    def short_convolution(
        self, x: Tensor, weight: Tensor, *, widths: tuple[int, int, int], cu_seqlens: Tensor | None
    ) -> tuple[Tensor, ...]:
        return tuple(_convolution(x, weight, cu_seqlens, *widths))

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, *, eps: float, activation: str) -> Tensor:
        return _norm(x, gate, weight, eps, activation)[0]

    def delta_step(self, *tensors: Tensor, largest_beta: float, eps: float, activation: str) -> Tensor:
        advance = _launchers("step").advance_layer if unobserved(*tensors) else torch.ops.attune.delta_step
        return advance(*tensors, largest_beta, eps, activation)
