"""One call of a layer as a flat list of instructions. In training, a backend runs each run of them as one node."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._compat import saving_is_hooked
from ...ops._chain import Callee, Chain, Step, chain_backend
from ...runtime.mask import Mask
from ..calls import CONSTANTS
from .parts import Fusing, parameter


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
    overwriting: Callable[..., Any] | None = None  # `function`, for a first input that no other code can see


class Segment(NamedTuple):
    instructions: tuple[tuple[Any, ...], ...]  # function, inputs, outputs, and the registers that are spent then
    chain: Chain | None
    values: tuple[int, ...]  # the chain's first inputs,
    parameters: tuple[tuple[nn.Module, str], ...]  # and its others
    spent: tuple[int, ...]


class Whole(NamedTuple):
    """A program as one chain."""

    chain: Chain
    first: tuple[Instruction, ...]  # They come before it, and have no gradient.
    values: tuple[int, ...]
    parameters: tuple[tuple[nn.Module, str], ...]
    calls: tuple[tuple[Any, ...], ...]  # For each of the last inputs: a `callee`, its modules and its other inputs.


class Program(NamedTuple):
    """It does not hold its own module, which is register 0. The call's arguments come next."""

    rest: tuple[Any, ...]  # the other registers' first values
    segments: tuple[Segment, ...]
    result: int | tuple[int, ...]
    labels: frozenset[str]
    whole: Whole | None
    is_checkpointed: bool

    def run(self, module: nn.Module, fusing: Fusing | None, arguments: Sequence[Any]) -> Any:
        values = [module, *arguments, *self.rest]
        # A checkpoint's two runs must save the same tensors, and only the second would know if a call has passes.
        may_be_whole = self.whole is not None and not self.is_checkpointed and fusing is not None and fusing.chains
        if may_be_whole and not saving_is_hooked() and (out := self._run_whole(values, fusing, "chain")) is not None:  # type: ignore[arg-type]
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


def _ran_as_node(segment: Segment, values: list[Any], fusing: Fusing) -> bool:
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
