"""Collects a call's instructions, drops those that nothing reads, and groups the others into a program's chains."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ...ops._chain import Chain, Step
from .parts import parameter
from .program import Call, Instruction, Program, Segment, Whole
from .whole import on_rows, token_major

_HIDDEN = 1  # the register of a layer's first argument, which a recomputed chain must have as its first input


class Builder:
    def __init__(self, kinds: Sequence[Any], is_token: bool = False) -> None:
        """`kinds` are those of the call's arguments: a type each, or for rotary tables their width."""
        self.kinds: list[Any] = [nn.Module, *kinds]
        self.is_token = is_token
        self._rest: list[Any] = []
        self._instructions: list[Instruction] = []
        self._first: list[Instruction] = []
        self._makers: dict[int, Instruction] = {}
        self._parameters: dict[int, tuple[nn.Module, str]] = {}
        self._renamed: dict[int, int] = {}
        self.none = self.constant(None)

    def constant(self, value: Any) -> int:
        self.kinds.append(type(value))
        self._rest.append(value)
        return len(self.kinds) - 1

    def is_none(self, register: int) -> bool:
        return self.kinds[register] is type(None)

    def parameter(self, module: nn.Module, name: str) -> int:
        """For a step. It is fetched on each call, as sharding and optimizers exchange tensors."""
        self._parameters[register := self.constant(None)] = module, name
        return register

    def emit(
        self, function: Callable[..., Any], inputs: Sequence[int], step: tuple[Any, ...] | None = None, *,
        results: int = 1, is_pure: bool = True, label: str = "", comes_first: bool = False,
        call: Call | None = None, overwriting: Callable[..., Any] | None = None,
    ) -> Any:  # fmt: skip
        """Returns its register, or one for each result. `step` is a kind, its further inputs, and its options.

        One that `comes_first` takes apart an argument that needs no gradient.
        """
        inputs = tuple(map(self.current, inputs))
        outputs = tuple(self.constant(...) for _ in range(results))
        chained = None if step is None else Step(step[0], (*inputs, *step[1]), outputs, step[2:])
        instruction = Instruction(function, inputs, outputs, chained, is_pure, label, call, overwriting)
        self._instructions.insert(0 if comes_first else len(self._instructions), instruction)
        self._first += [instruction] * comes_first
        self._makers.update(dict.fromkeys(outputs, instruction))
        return outputs[0] if results == 1 else outputs

    def maker(self, register: int) -> Instruction | None:
        """The instruction that computes it."""
        return self._makers.get(self.current(register))

    def rename(self, register: int, to: int) -> None:
        """From now on, read the same value from elsewhere."""
        self._renamed[register] = to

    def current(self, register: int) -> int:
        return self._renamed.get(register, register)

    def finish(self, result: int | tuple[int, ...], is_checkpointed: bool = False) -> Program:
        result = self.current(result) if isinstance(result, int) else tuple(map(self.current, result))
        results = {result} if isinstance(result, int) else set(result)
        live, kept = set(results), []
        for it in reversed(self._instructions):
            if not it.is_pure or not live.isdisjoint(it.outputs):
                kept.append((it, tuple({*it.inputs, *it.outputs} - live)))
                live.update(it.inputs)
        reads = Counter([*results, *(register for it, _ in kept for register in it.inputs)])
        kept = [(self._in_place_if_unseen(it, reads), spent) for it, spent in kept]
        whole = self._whole([it for it, _ in reversed(kept)], result, is_checkpointed)
        if is_checkpointed:
            # A recomputation stops at the last saved tensor. torch saves before a product, and a chain after it.
            tail = len(
                list(itertools.takewhile(lambda pair: pair[0].step and pair[0].step.kind in ("add", "scale"), kept))
            )
            if tail < len(kept) and (last := kept[tail][0].step) is not None and last.kind == "linear":
                kept[: tail + 1] = [(it._replace(step=None), spent) for it, spent in kept[: tail + 1]]
        kept.reverse()
        groups = [list(group) for _, group in itertools.groupby(kept, lambda pair: pair[0].step is None)]
        segments = tuple(
            self._segment(group, [it for later in groups[at + 1 :] for it, _ in later], results)
            for at, group in enumerate(groups)
        )
        return Program(
            tuple(self._rest), segments, result, frozenset(it.label for it, _ in kept) - {""}, whole, is_checkpointed
        )

    def _in_place_if_unseen(self, instruction: Instruction, reads: Counter[int]) -> Instruction:
        """A product's result is new memory, which is its only reader's to overwrite."""
        if instruction.overwriting is None or reads[first := instruction.inputs[0]] > 1:
            return instruction
        is_new = (maker := self.maker(first)) is not None and maker.step is not None and maker.step.kind == "linear"
        return instruction._replace(function=instruction.overwriting) if is_new else instruction

    def _whole(
        self, instructions: list[Instruction], result: int | tuple[int, ...], is_recomputed: bool
    ) -> Whole | None:
        first = tuple(itertools.takewhile(self._first.__contains__, instructions))
        steps, calls = [], {}
        unmade: list[int] = []
        for it in instructions[len(first) :]:
            if it.call is not None:
                callee, span = self.constant(None), it.call.variables
                calls[callee] = it.call.callee, it.inputs[: span.start], it.inputs[span.stop :]
                steps.append(Step("call", (callee, *it.inputs[span]), it.outputs[:1], ()))
                unmade += it.outputs[1:]
            elif it.step is None or (is_recomputed and it.step.kind == "dropout"):
                return None
            else:
                steps.append(it.step)
        if not calls and not is_recomputed:  # It is one chain as it is.
            return None
        made, values, parameters = self._registers(steps)
        outputs = (result,) if isinstance(result, int) else result
        values = [it for it in values if it not in calls]
        others = {at for _, *inputs in calls.values() for part in inputs for at in part}
        # Only a call's first result is made, and only its variables come from the chain.
        is_closed = others.isdisjoint(made) and set(unmade).isdisjoint(values)
        if not is_closed or not set(outputs) <= set(made) or values[0] != _HIDDEN:
            return None
        steps, tables = token_major(steps), {at for it in first for at in it.outputs}
        if calls and all(self.is_none(it) or it in tables for it in values[1:]):
            steps, outputs = on_rows(steps, _HIDDEN, outputs, lambda: self.constant(...))
        chain = self._chain(steps, (*values, *parameters, *calls), outputs)
        return Whole(chain, first, tuple(values), tuple(map(self._parameters.get, parameters)), tuple(calls.values()))  # type: ignore[arg-type]

    def _segment(self, group: list[tuple[Instruction, Any]], later: list[Instruction], results: set[int]) -> Segment:
        instructions = tuple((*it[:3], spent) for it, spent in group)
        steps: Any = tuple(it.step for it, _ in group)
        if len(steps) < 2 or steps[0] is None:
            return Segment(instructions, None, (), (), ())
        made, values, parameters = self._registers(steps)
        for_steps = {register for it in later if it.step for register in it.inputs}
        for_others = results.union(*(it.inputs for it in later if not it.step))
        # A residual is handed through, so that a kernel adds its two gradients. Other code may not edit such a view.
        through = [it for it in values if it in for_steps - for_others and not self.is_none(it)]
        outputs = (*(it for it in made if it in for_steps or it in for_others), *through)
        chain = self._chain(steps, (*values, *parameters), outputs)
        spent = tuple(register for _, registers in group for register in registers)
        return Segment(instructions, chain, tuple(values), tuple(self._parameters[it] for it in parameters), spent)

    def _registers(self, steps: Sequence[Step]) -> tuple[list[int], list[int], list[int]]:
        """Those that the steps make, the other values that they read, and their parameters."""
        made = [register for step in steps for register in step.outputs]
        read = list(dict.fromkeys(it for step in steps for it in step.inputs if it not in made))
        return made, [it for it in read if it not in self._parameters], [it for it in read if it in self._parameters]

    def _chain(self, steps: Sequence[Step], inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Chain:
        widths = [parameter(*self._parameters[it.inputs[2]]).numel() for it in steps if it.kind == "norm"]
        return Chain(tuple(steps), inputs, outputs, max(widths, default=1), {})
