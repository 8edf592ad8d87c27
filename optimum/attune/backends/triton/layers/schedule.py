"""What a chain's passes do at each step, worked out once for each set of inputs that need gradients."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ...base import Chain, Step
from .steps import BACKWARD, FORWARD, GRADIENTS_READ, TAKES_ROWS


class Entry(NamedTuple):
    forward: Callable[..., Any]
    step: Step
    read: Callable[[dict[int, Any]], tuple[Any, ...]]  # It gives the inputs' values.
    places: tuple[tuple[int, int], ...]  # each result's place and register
    backward: Callable[..., None] | None  # None where no gradient passes
    spent: tuple[int, ...]  # the registers that nothing reads after it


class Schedule(NamedTuple):
    entries: tuple[Entry, ...]
    wanted: frozenset[int]  # the registers that get a gradient,
    flat: frozenset[int]  # those whose gradient may come as rows,
    shaped_inputs: tuple[int, ...]  # and those of the chain's inputs whose gradient must be given their shape
    unread: frozenset[int]  # the results that no backward function depends on


def schedule_of(chain: Chain, needs_gradient: tuple[bool, ...]) -> Schedule:
    if (found := chain.schedules.get(needs_gradient)) is None:
        found = chain.schedules[needs_gradient] = _schedule(chain, needs_gradient)
    return found


def _schedule(chain: Chain, needs_gradient: tuple[bool, ...]) -> Schedule:
    wanted = set(inputs := tuple(itertools.compress(chain.inputs, needs_gradient)))
    for step in chain.steps:
        wanted.update(() if wanted.isdisjoint(step.inputs) else step.outputs)
    live, entries = {*chain.inputs, *chain.outputs}, []
    for step in reversed(chain.steps):
        backward = BACKWARD[step.kind] if step.outputs[0] in wanted else None
        places, spent = tuple(enumerate(step.outputs)), tuple({*step.inputs, *step.outputs} - live)
        entries.append(Entry(FORWARD[step.kind], step, _reader(step.inputs), places, backward, spent))
        live.update(step.inputs)
    flat = frozenset(it.outputs[0] for it in chain.steps if it.kind in TAKES_ROWS)
    weights = {it for step in chain.steps if step.kind in ("linear", "glu") for it in step.inputs[2:]}
    shaped = tuple(it for it in inputs if it not in weights)
    return Schedule(tuple(reversed(entries)), frozenset(wanted), flat, shaped, _unread(chain))


def _reader(registers: tuple[int, ...]) -> Callable[[dict[int, Any]], tuple[Any, ...]]:
    first = registers[0]
    return operator.itemgetter(*registers) if len(registers) > 1 else lambda values: (values[first],)


def _unread(chain: Chain) -> frozenset[int]:
    needed: set[int] = set()
    unread: set[int] = set()
    for step in reversed(chain.steps):
        if step.kind in GRADIENTS_READ and needed.isdisjoint(step.outputs):
            unread.update(step.outputs)
            needed.update(step.inputs[: GRADIENTS_READ[step.kind]])
        else:
            needed.update(step.inputs)
    return frozenset(unread)
