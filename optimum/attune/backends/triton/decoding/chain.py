"""Runs a chain for one token. The steps around a linear layer join the launch that reads its weight."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...base import Chain, Step
from ..layers.steps import FORWARD, ForwardPass
from .projection import Norm, project

_ABSENT = -1  # a register that holds None


def run(chain: Chain, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    forward, steps = ForwardPass(chain, tensors), list(chain.steps)
    values: dict[int, Any] = forward.values | {_ABSENT: None}
    if fuses := _may_fuse(chain, values, forward.autocast):
        steps = list(_taken_apart(steps, values))
    while steps:
        if not (fuses and _ran_projection(steps, values, chain.outputs)):
            step = steps.pop(0)
            results, _ = FORWARD[step.kind](forward, step, *[values[it] for it in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
    return tuple(values[it] for it in chain.outputs)


def _may_fuse(chain: Chain, values: dict[int, Any], autocast: Any) -> bool:
    x = values[chain.inputs[0]]
    tables = {it for step in chain.steps if step.kind == "rotary" for it in step.inputs[2:]}
    dtypes = {it.dtype for register, it in values.items() if it is not None and register not in tables}
    is_widened = autocast is not None and any(it.kind == "norm" and it.options[2] for it in chain.steps)
    has_adapters = any(it.kind == "low_rank" for it in chain.steps)
    return len(x) == 1 and dtypes == {autocast or x.dtype} and not is_widened and not has_adapters


def _taken_apart(steps: list[Step], values: dict[int, Any]) -> Iterator[Step]:
    """A sum belongs with the product before it, and not with the norm after it. So does an activation."""
    spare = itertools.count(_ABSENT - 1, -1)
    for step in steps:
        if step.kind == "norm" and values.get(step.inputs[1], step) is not None:
            yield Step("add", step.inputs[:2], step.outputs[1:], ())
            yield step._replace(
                inputs=(step.outputs[1], _ABSENT, *step.inputs[2:]), outputs=(step.outputs[0], next(spare))
            )
        elif step.kind == "glu" and values[step.inputs[2]] is not None:
            yield step._replace(inputs=(*step.inputs[:2], _ABSENT, _ABSENT), outputs=(hidden := next(spare),))
            yield Step("linear", (hidden, _ABSENT, *step.inputs[2:]), step.outputs, (None,))
        else:
            yield step


def _ran_projection(steps: list[Step], values: dict[int, Any], outputs: Sequence[int]) -> bool:
    """If the first step begins a projection, run all of that, and remove its steps."""

    def readers(*registers: int) -> list[Step]:
        """Empty if the caller reads one too."""
        found = [it for it in steps if not set(it.inputs).isdisjoint(registers)]
        return found if set(outputs).isdisjoint(registers) else []

    first, norm = steps[0], None
    x = values[first.inputs[0]]
    if first.kind == "norm":
        taken, linears = [first], readers(first.outputs[0])
        norm = Norm(values[first.inputs[2]], values[first.inputs[3]], *first.options[:2])
        if norm.weight.shape != x.shape[-1:]:
            return False
    else:
        taken, linears = [], [it for it in steps if it.kind == "linear" and it.inputs[0] == first.inputs[0]][:3]
    if not 0 < len(linears) <= 3 or (norm is None and first.kind != "linear"):
        return False
    if any(it.kind != "linear" or values.get(it.inputs[1], it) is not None for it in linears):
        return False
    weights, biases = ([values[it.inputs[at]] for it in linears] for at in (2, 3))
    if any(it is None or it.shape[1:] != x.shape[-1:] or not it.is_contiguous() for it in weights):
        return False
    if len({it is None for it in biases}) > 1:
        return False

    results, act, residual = [it.outputs[0] for it in linears], None, None
    after = readers(*results)
    if len(after) == 1 and after[0].kind == "glu" and (halves := _gate_and_up(after[0], results, weights, biases)):
        (weights, biases), act = halves, after[0].options[0]
    elif len(after) == 1 == len(results) and after[0].kind == "add":
        other = values.get(after[0].inputs[after[0].inputs[0] == results[0]])
        residual = other if other is not None and other.shape == (*x.shape[:-1], len(weights[0])) else None
    if act is not None or residual is not None:
        taken, results = [*taken, *after], list(after[0].outputs)
    values.update(zip(results, project(x, weights, biases, norm, act, residual), strict=True))
    steps[:] = [it for it in steps if it not in taken and it not in linears]
    return True


def _gate_and_up(glu: Step, results: list[int], weights: list[Any], biases: list[Any]) -> tuple[Any, Any] | None:
    """The weights and the biases in that order, if they give all of the activation's inputs."""
    gated = glu.options[1]
    if len(results) == 2 and {*results} == {*glu.inputs[:2]} and weights[0].shape == weights[1].shape:
        order = slice(None, None, 1 if results[0] == glu.inputs[0] else -1)
        return weights[order], biases[order]
    if results != [glu.inputs[0]] or (gated and len(weights[0]) % 2):
        return None
    if not gated:
        return weights, biases
    return weights[0].chunk(2), (None, None) if biases[0] is None else biases[0].chunk(2)
