"""One call of a layer as a flat list of instructions. In training, a backend runs each run of them as one node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _compat
from ...ops._chain import Callee, Chain, Step, chain_backend
from ...runtime.mask import Mask
from ..calls import CONSTANTS
from .parts import Fusing, parameter
from .whole import on_rows, token_major

_HIDDEN = 1  # the register of a layer's first argument, which a recomputed chain must have as its first input


class Call(NamedTuple):
    """How an instruction that is no step, has no weights and draws nothing can be part of a whole layer's chain."""

    variables: slice  # the inputs that its first result is differentiated by. Only modules come before them.
    # From whether it is of use only with passes, and the other inputs. Its variables are [B, T, H, D].
    callee: Callable[..., Callee | None]


class Instruction(NamedTuple):
    """Inputs and outputs are registers: places in the list of a call's values."""

    function: Callable[..., Any]  # called with a `Fusing` or None, and the inputs' values
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    step: Step | None = None  # The same for a chain, if it can be part of one. It also reads parameters.
    is_pure: bool = True  # Otherwise it runs even if nothing reads its outputs.
    label: str = ""  # what it fuses, for the report
    call: Call | None = None


class _Segment(NamedTuple):
    instructions: tuple[tuple[Any, ...], ...]  # function, inputs, outputs, and the registers that are spent then
    chain: Chain | None
    values: tuple[int, ...]  # the chain's first inputs,
    parameters: tuple[tuple[nn.Module, str], ...]  # and its others
    spent: tuple[int, ...]


class _Whole(NamedTuple):
    """A program as one chain."""

    chain: Chain
    first: tuple[Instruction, ...]  # They come before it, and have no gradient.
    values: tuple[int, ...]
    parameters: tuple[tuple[nn.Module, str], ...]
    calls: tuple[tuple[Any, ...], ...]  # For each of the last inputs: a `callee`, its modules and its other inputs.


class Program(NamedTuple):
    """It does not hold its own module, which is register 0. The call's arguments come next."""

    rest: tuple[Any, ...]  # the other registers' first values
    segments: tuple[_Segment, ...]
    result: int | tuple[int, ...]
    labels: frozenset[str]
    whole: _Whole | None
    is_checkpointed: bool

    def run(self, module: nn.Module, fusing: Fusing | None, arguments: Sequence[Any]) -> Any:
        values = [module, *arguments, *self.rest]
        if fusing is not None and fusing.chains and self.whole is not None and not self.is_checkpointed:
            # A checkpoint's two runs must save the same tensors, and only the second would know if a call has passes.
            is_hooked = _compat.top_saved_tensors_default_hooks(False) is not None
            if not is_hooked and (out := self._run_whole(values, fusing, "chain")) is not None:
                return out
        chains = fusing is not None and (fusing.chains or fusing.is_token)
        for segment in self.segments:
            if chains and segment.chain is not None and _ran_as_node(segment, values, fusing):  # type: ignore[arg-type]
                continue
            for function, inputs, outputs, spent in segment.instructions:
                if len(outputs) == 1:
                    values[outputs[0]] = function(fusing, *[values[it] for it in inputs])
                else:
                    values[outputs[0] : outputs[-1] + 1] = function(fusing, *[values[it] for it in inputs])
                for register in spent:
                    values[register] = None
        result = self.result
        return values[result] if isinstance(result, int) else tuple(values[it] for it in result)

    def run_recomputed(self, module: nn.Module, fusing: Fusing | None, arguments: Sequence[Any]) -> Any:
        """As `run` under a checkpoint, but as one node that keeps only its inputs. None if it cannot be."""
        if self.whole is None or fusing is None or not fusing.chains:
            return None
        return self._run_whole([module, *arguments, *self.rest], fusing, "recomputed_chain")

    def _run_whole(self, values: list[Any], fusing: Fusing, method: str) -> Any:
        chain, first, registers, parameters, calls = self.whole  # type: ignore[misc]
        read, callees = values.__getitem__, []
        for callee, modules, others in calls:
            given = list(map(read, others))
            if not all(map(_is_constant, given)):  # It might need a gradient.
                return None
            if (found := callee(method == "chain", *map(read, modules), *given)) is None:
                return None
            callees.append(found)
        for it in first:
            values[it.outputs[0] : it.outputs[-1] + 1] = it.function(fusing, *map(read, it.inputs))
        tensors = [*map(read, registers), *itertools.starmap(parameter, parameters)]
        if (backend := chain_backend(fusing.request, chain, tensors, method)) is None:
            return None
        results = getattr(backend, method)(chain, *tensors, *callees)
        return results[0] if isinstance(self.result, int) else results


def _is_constant(value: object) -> bool:
    if type(value) is Mask:
        return value.bias is None and not value.may_be_edited()
    return not value.requires_grad if type(value) is Tensor else isinstance(value, CONSTANTS)


def _ran_as_node(segment: _Segment, values: list[Any], fusing: Fusing) -> bool:
    chain: Any = segment.chain
    tensors = [*map(values.__getitem__, segment.values), *itertools.starmap(parameter, segment.parameters)]
    method = "token_chain" if fusing.is_token else "chain"
    if (backend := chain_backend(fusing.request, chain, tensors, method)) is None:
        return False
    for register in segment.spent:
        values[register] = None
    for register, result in zip(chain.outputs, getattr(backend, method)(chain, *tensors), strict=True):
        values[register] = result
    return True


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
        call: Call | None = None,
    ) -> Any:  # fmt: skip
        """Returns its register, or one for each result. `step` is a kind, its further inputs, and its options.

        One that `comes_first` takes apart an argument that needs no gradient.
        """
        inputs = tuple(map(self.current, inputs))
        outputs = tuple(self.constant(...) for _ in range(results))
        chained = None if step is None else Step(step[0], (*inputs, *step[1]), outputs, step[2:])
        instruction = Instruction(function, inputs, outputs, chained, is_pure, label, call)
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

    def _whole(
        self, instructions: list[Instruction], result: int | tuple[int, ...], is_recomputed: bool
    ) -> _Whole | None:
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
        return _Whole(chain, first, tuple(values), tuple(map(self._parameters.get, parameters)), tuple(calls.values()))  # type: ignore[arg-type]

    def _segment(self, group: list[tuple[Instruction, Any]], later: list[Instruction], results: set[int]) -> _Segment:
        instructions = tuple((*it[:3], spent) for it, spent in group)
        steps: Any = tuple(it.step for it, _ in group)
        if len(steps) < 2 or steps[0] is None:
            return _Segment(instructions, None, (), (), ())
        made, values, parameters = self._registers(steps)
        for_steps = {register for it in later if it.step for register in it.inputs}
        for_others = results.union(*(it.inputs for it in later if not it.step))
        # A residual is handed through, so that a kernel adds its two gradients. Other code may not edit such a view.
        through = [it for it in values if it in for_steps - for_others and not self.is_none(it)]
        outputs = (*(it for it in made if it in for_steps or it in for_others), *through)
        chain = self._chain(steps, (*values, *parameters), outputs)
        spent = tuple(register for _, registers in group for register in registers)
        return _Segment(instructions, chain, tuple(values), tuple(self._parameters[it] for it in parameters), spent)

    def _registers(self, steps: Sequence[Step]) -> tuple[list[int], list[int], list[int]]:
        """Those that the steps make, the other values that they read, and their parameters."""
        made = [register for step in steps for register in step.outputs]
        read = list(dict.fromkeys(it for step in steps for it in step.inputs if it not in made))
        return made, [it for it in read if it not in self._parameters], [it for it in read if it in self._parameters]

    def _chain(self, steps: Sequence[Step], inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Chain:
        widths = [parameter(*self._parameters[it.inputs[2]]).numel() for it in steps if it.kind == "norm"]
        return Chain(tuple(steps), inputs, outputs, max(widths, default=1), {})
