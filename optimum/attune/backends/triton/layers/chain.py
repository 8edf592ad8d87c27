"""A chain of steps as one autograd node, with a backward pass of its own.

As separate operations a layer is some fifty nodes, and the host takes longer over them than the card over the products.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .... import _compat
from ...base import Chain
from ...kernels.observers import saving_is_hooked, unobserved
from .operations import OPERATIONS, Gradients, launchers, refuse_second_derivative
from .steps import BACKWARD, FORWARD, BackwardPass, ForwardPass


class _Chain(Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, *tensors: Any) -> tuple[Tensor, ...]:
        values = dict(zip(chain.inputs, tensors, strict=True))
        wanted = {it for it, is_wanted in zip(chain.inputs, ctx.needs_input_grad[1:], strict=True) if is_wanted}
        run, saved, ends = ForwardPass(chain, values, wanted), [], []
        for step in chain.steps:
            results, kept = FORWARD[step.kind](run, step, *[values[it] for it in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
            if not wanted.isdisjoint(step.inputs):
                wanted.update(step.outputs)
                saved += kept
            ends.append(len(saved))
        ctx.chain, ctx.wanted, ctx.ends = chain, wanted, ends
        ctx.shapes = {register: it.shape for register, it in values.items() if register in wanted}
        _save(ctx, saved, run)
        ctx.set_materialize_grads(False)
        # Detached, since autograd would forbid the caller to edit a view in place.
        return tuple([values[it] if it in chain.inputs else values[it].detach() for it in chain.outputs])

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Gradients:
        saved = _saved(ctx)
        with _compat.DisableAutocast():
            if not torch.is_grad_enabled():
                return None, *_gradients(ctx, saved, d_results)
            return None, *_Last.apply(lambda: _gradients(ctx, saved, d_results), *d_results, *saved)


def _save(ctx: Any, tensors: list[Any], run: ForwardPass) -> None:
    """A checkpoint's hooks take longer over a tensor than a launch does, so they get only activations, each once."""
    if not saving_is_hooked():
        ctx.places = None
        return ctx.save_for_backward(*tensors)
    weights = set(map(id, run.weights()))
    activations = {id(it): it for it in tensors if type(it) is Tensor and id(it) not in weights}
    numbers = {key: number for number, key in enumerate(activations)}
    ctx.places = [numbers.get(id(it), it) for it in tensors]
    return ctx.save_for_backward(*activations.values())


def _saved(ctx: Any) -> list[Any]:
    saved = ctx.saved_tensors
    return list(saved) if ctx.places is None else [saved[it] if type(it) is int else it for it in ctx.places]


def _gradients(ctx: Any, saved: list[Any], d_results: Sequence[Tensor | None]) -> Gradients:
    """It empties `saved` step by step, which frees what a checkpoint has computed again."""
    chain, ends = ctx.chain, ctx.ends
    given = {register: it for register, it in zip(chain.outputs, d_results, strict=True) if it is not None}
    run = BackwardPass(launchers() if unobserved(*given.values()) else OPERATIONS, ctx.wanted, ctx.shapes, given)
    for at in range(len(ends) - 1, -1, -1):
        step, start = chain.steps[at], ends[at - 1] if at else 0
        d_outputs = [given.pop(it, None) for it in step.outputs]
        if step.outputs[0] in ctx.wanted and any([it is not None for it in d_outputs]):  # noqa: C419  (quicker)
            BACKWARD[step.kind](run, step, d_outputs, *saved[start:])
        del saved[start:]
    return tuple([given.get(it) for it in chain.inputs])


class _Last(Function):
    """Gradients that refuse to be differentiated: most of what a chain saves is outside the graph."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return gradients()

    backward = staticmethod(refuse_second_derivative)  # type: ignore[assignment]


class Chains:
    """For plain tensors on one device. `ops._chain.chain_backend` checks that."""

    chain = staticmethod(super(Function, _Chain).apply)
