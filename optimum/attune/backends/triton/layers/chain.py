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
from ...kernels.observers import unobserved
from .operations import OPERATIONS, Gradients, launchers, refuse_second_derivative
from .schedule import Schedule, schedule_of
from .steps import BackwardPass, ForwardPass


class _Chain(Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.chain, ctx.schedule = chain, schedule_of(chain, ctx.needs_input_grad[1:])
        run = ForwardPass(chain, tensors, ctx.schedule.wanted)
        saved, ctx.ends, ctx.shapes = _run_steps(ctx.schedule, run)
        ctx.notes = run.notes
        _save(ctx, saved, run)
        return _results(ctx, run)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Gradients:
        saved = _saved(ctx)
        return None, *_once(ctx, lambda: _gradients(ctx, saved, ctx.ends, ctx.notes, d_results), d_results, saved)


class _RecomputedChain(Function):
    """A checkpoint of its own. torch's runs the layer's Python twice, and a hook for each tensor that it saves."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        ctx.chain, ctx.schedule = chain, schedule_of(chain, ctx.needs_input_grad[1:])
        run = ForwardPass(chain, (x, *others), ctx.schedule.wanted, keeps=False)
        _, _, ctx.shapes = _run_steps(ctx.schedule, run)
        ctx.autocast, ctx.others = run.autocast, others
        ctx.save_for_backward(x)  # As under torch's, hooks that offload see the layer's input alone.
        return _results(ctx, run)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Gradients:
        inputs, schedule = (*ctx.saved_tensors, *ctx.others), ctx.schedule
        if not _compat.backward_keeps_graph():  # Autograd frees only what it saved, and a loss is often kept.
            del ctx.others

        def gradients() -> Gradients:
            with torch.autocast(inputs[0].device.type, ctx.autocast, ctx.autocast is not None):
                run = ForwardPass(ctx.chain, inputs, schedule.wanted, schedule.unread)
                saved, ends, _ = _run_steps(schedule, run)
            notes = run.notes
            del run  # It holds copies that only `saved` should.
            return _gradients(ctx, saved, ends, notes, d_results)

        return None, *_once(ctx, gradients, d_results, inputs)


def _run_steps(schedule: Schedule, run: ForwardPass) -> tuple[list[Any], list[int], dict[int, Any]]:
    """What the backward functions get, where each one's share of that ends, and the shapes of the gradients."""
    values, keeps = run.values, run.keeps
    saved: list[Any] = []
    ends, shapes = [0], {it: values[it].shape for it in schedule.shaped_inputs}
    for forward, step, read, places, backward, spent in schedule.entries:
        results, kept = forward(run, step, *read(values))
        for at, register in places:
            result = values[register] = results[at]
            if backward is not None and result is not None:
                shapes[register] = result.shape
        if backward is not None and keeps:
            saved += kept
        ends.append(len(saved))
        for register in spent:
            del values[register]
    return saved, ends, shapes


def _results(ctx: Any, run: ForwardPass) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    # Detached, since autograd would forbid the caller to edit a view in place.
    return tuple([run.values[it] if it in run.given else run.values[it].detach() for it in ctx.chain.outputs])


def _save(ctx: Any, tensors: list[Any], run: ForwardPass) -> None:
    """A checkpoint's hooks take longer over a tensor than a launch does, so they get only activations, each once."""
    if not _compat.saving_is_hooked():
        ctx.places = None
        return ctx.save_for_backward(*tensors)
    weights = set(map(id, run.weights()))
    activations = {id(it): it for it in tensors if type(it) is Tensor and id(it) not in weights}
    numbers = {key: number for number, key in enumerate(activations)}
    ctx.places = [numbers.get(id(it), it) for it in tensors]
    return ctx.save_for_backward(*activations.values())


def _saved(ctx: Any) -> list[Any]:
    saved = ctx.saved_tensors
    if (places := ctx.places) is None:
        return list(saved)
    if not _compat.backward_keeps_graph():
        del ctx.places
    return [saved[it] if type(it) is int else it for it in places]


def _gradients(
    ctx: Any, saved: list[Any], ends: list[int], notes: dict[int, Any], d_results: Sequence[Tensor | None]
) -> Gradients:
    """It empties `saved` step by step, which frees what a checkpoint has computed again."""
    chain, (entries, wanted, flat, *_) = ctx.chain, ctx.schedule
    given = {register: it for register, it in zip(chain.outputs, d_results, strict=True) if it is not None}
    kernels = launchers() if unobserved(*given.values()) else OPERATIONS
    run = BackwardPass(kernels, wanted, flat, ctx.shapes, notes, given)
    with _compat.DisableAutocast():
        for (_, step, _, _, backward, _), start in zip(entries[::-1], ends[-2::-1], strict=True):
            if backward is not None and not given.keys().isdisjoint(step.outputs):
                backward(run, step, [given.pop(it, None) for it in step.outputs], *saved[start:])
            del saved[start:]
    return tuple([given.get(it) for it in chain.inputs])


def _once(ctx: Any, gradients: Callable[[], Gradients], d_results: Sequence[Any], sources: Sequence[Any]) -> Gradients:
    if not torch.is_grad_enabled():
        return gradients()
    leaves = [getattr(node, "variable", None) for node, _ in ctx.next_functions]  # Some are saved only as a cast.
    return _Last.apply(gradients, *d_results, *sources, *leaves)


class _Last(Function):
    """Gradients that refuse to be differentiated: most of what a chain saves is outside the graph."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return gradients()

    backward = staticmethod(refuse_second_derivative)  # type: ignore[assignment]


class Chains:
    """For plain tensors on one device. `ops._chain.chain_backend` checks that."""

    chain = staticmethod(super(Function, _Chain).apply)
    recomputed_chain = staticmethod(super(Function, _RecomputedChain).apply)
