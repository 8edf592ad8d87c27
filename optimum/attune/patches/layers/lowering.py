"""Turns a call of a module into a program. A part that is not recognised, or has hooks, is called as it is."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..._pickles import name_of
from ...families import family_of
from ..foreign import COLLECTING, has_hooks, is_library_code
from ..state import state_of
from . import activation, linear, norm
from .attention import emit_attention
from .attention_probe import plan_attention
from .builder import Builder
from .parts import Fusing, may_replace
from .program import Program
from .projection import Adapted, adapted, dequantiser, is_plain_linear
from .wiring import Value, wiring_of

_SAME_NUMBERS = ("fused", "gelu")  # Other wrappers of ours must run.


def lower(
    module: nn.Module, kinds: Sequence[Any], keywords: tuple[str, ...], fuses: bool = True, spied: bool = False,
    is_token: bool = False, is_checkpointed: bool = False,
) -> Program | None:  # fmt: skip
    """The program for arguments of these `kinds`, the last of them under `keywords`; None if there is none.

    With `spied`, transformers' hooks are collecting attention weights.
    """
    lowering = _Lowering(Builder(kinds, is_token), fuses, spied, is_checkpointed)
    result = lowering.inline(module, list(range(1, len(kinds) + 1)), keywords, register=0)
    return None if result is None else lowering.builder.finish(result, is_checkpointed)


class _Lowering:
    def __init__(self, builder: Builder, fuses: bool, spied: bool, is_checkpointed: bool) -> None:
        self.builder, self.fuses, self.spied, self.is_checkpointed = builder, fuses, spied, is_checkpointed

    def call(self, module: Any, arguments: list[int], keywords: tuple[str, ...] = ()) -> Any:
        """The result's register, or a tuple of them."""
        builder = self.builder
        if _is_bare(module, ()):
            result = self._part(module, arguments[0]) if len(arguments) == 1 and not keywords else None
            result = self.inline(module, arguments, keywords) if result is None else result
        else:
            is_idle = not self.spied and _is_bare(module, COLLECTING)
            result = self._attention(module, arguments, keywords, None) if is_idle else None
        if result is None:
            return builder.emit(functools.partial(_call, module, keywords), arguments, is_pure=False)
        return result

    def inline(self, module: Any, arguments: list[int], keywords: tuple[str, ...], register: int | None = None) -> Any:
        if (result := self._attention(module, arguments, keywords, register)) is not None:
            return result
        wiring = wiring_of(module, tuple(not self.builder.is_none(it) for it in arguments), keywords)
        if wiring is None:
            return None
        values: list[Any] = list(arguments)

        def register_of(operand: Any) -> int:
            found = values[operand.number] if type(operand) is Value else self.builder.constant(operand)
            return self.builder.emit(_tuple, found) if isinstance(found, tuple) else found

        for kind, operands, detail in wiring.links:
            if kind == "item" and isinstance(items := values[operands[0].number], tuple):
                values.append(items[detail])
            else:
                values.append(self._link(module, kind, list(map(register_of, operands)), detail))
        if type(wiring.result) is tuple:
            return tuple(map(register_of, wiring.result))
        return register_of(wiring.result)

    def _link(self, module: Any, kind: str, inputs: list[int], detail: Any) -> Any:
        builder = self.builder
        if kind == "call":
            return self.call(module._modules[detail[0]], inputs, detail[1])
        if kind == "add":
            return builder.emit(_add, inputs, ("add", ()))
        if kind == "scale":
            return builder.emit(functools.partial(_scale, detail), inputs, ("scale", (), detail))
        if kind == "mul":
            return activation.emit_product(builder, *inputs)
        if kind == "half":
            return activation.emit_half(builder, inputs[0], detail)
        if kind == "dropout":
            return self._dropout(inputs[0], detail)
        return builder.emit(functools.partial(_item, detail), inputs)

    def _part(self, module: Any, x: int) -> int | None:
        builder, kind = self.builder, type(module)
        if kind is nn.Identity:
            return x
        if kind is nn.Dropout and not module.inplace and is_library_code(nn.functional.dropout):
            return self._dropout(x, module.p) if module.training and module.p else x
        if is_plain_linear(module):
            return linear.emit_linear(builder, module, x, takes_activation=not self.is_checkpointed)
        if self.fuses and (found := adapted(module)) is not None:
            return self._adapted(found, x)
        if (plan := norm.plan_norm(module)) is not None:
            return norm.emit_norm(builder, plan, module, x)
        return activation.emit_activation(builder, module, x)

    def _adapted(self, found: Adapted, x: int) -> int | None:
        """A base whose weight can be read adds its product to the adapter's. Any other is called as it is."""
        builder, (base, adapters) = self.builder, found
        if len(adapters) != 1:
            return None if adapters else self.call(base, [x])
        update = linear.emit_low_rank(builder, adapters[0], self.call(adapters[0].dropout, [x]))
        if is_plain_linear(base) or dequantiser(base):
            return linear.emit_linear(builder, base, x, update)
        return builder.emit(linear.add_update, [self.call(base, [x]), update], ("update", ()))

    def _dropout(self, x: int, p: float) -> int:
        step = ("dropout", (), p) if p < 1 else None
        return self.builder.emit(functools.partial(_dropout, p), [x], step, is_pure=False)

    def _attention(self, module: Any, arguments: list[int], keywords: tuple[str, ...], register: int | None) -> Any:
        found = plan_attention(module, self.builder, arguments, keywords, self.fuses)
        if found is None:
            return None
        plan, given = found
        # A family may put the heads first before it norms them, which other code than ours would see.
        norms = [module._modules[name] for name in plan.norms]
        if plan.norms_heads and not all(_is_bare(it, ()) and norm.plan_norm(it) for it in norms):
            return None

        def child(name: str, x: int) -> int:
            return self.call(module._modules[name], [x])

        owner = self.builder.constant(module) if register is None else register
        return emit_attention(self.builder, plan, owner, module.training, given, child)


def _is_bare(module: Any, harmless: tuple[str, ...]) -> bool:
    """Whether calling it runs its class's `forward` and nothing that matters besides."""
    if has_hooks(module, harmless) or not may_replace(module) or isinstance(module, GradientCheckpointingLayer):
        return False
    if (state := state_of(module)) is not None:
        wrappers = map(name_of, state.wrappers.get("forward", ()))
        if state.preparations or any(name not in _SAME_NUMBERS for name in wrappers):
            return False
    return not family_of(module).keeps_bits


def _call(module: Any, keywords: tuple[str, ...], fusing: Fusing | None, *values: Any) -> Any:
    if not keywords:
        return module(*values)
    return module(*values[: -len(keywords)], **dict(zip(keywords, values[-len(keywords) :], strict=True)))


def _tuple(fusing: Fusing | None, *values: Any) -> tuple[Any, ...]:
    return values


def _item(index: int, fusing: Fusing | None, values: Any) -> Any:
    return values[index]


def _add(fusing: Fusing | None, first: Tensor, second: Tensor) -> Tensor:
    return first + second


def _scale(factor: float, fusing: Fusing | None, x: Tensor) -> Tensor:
    return x * factor


def _dropout(p: float, fusing: Fusing | None, x: Tensor) -> Tensor:
    return nn.functional.dropout(x, p)
