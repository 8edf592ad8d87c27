"""Watches a stand-in for an attention module, guesses its plan, and holds the guess to its numbers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops._rotary import RotaryStyle
from ..attention.forward import TRIAL
from ..calls import parameters_of
from ..probe import agree, noise, probe, stand_in, widths
from .attention import CACHE_NAMES, MASK, TABLES, AttentionPlan, arguments_of, emit_attention
from .builder import Builder
from .parts import is_library_module

_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool, device="cpu")
_PLAIN = (type(None), bool, int, float)
_ATTENDED = "attention itself"


def plan_attention(
    module: Any, builder: Builder, arguments: list[int], keywords: tuple[str, ...], fuses: bool
) -> tuple[AttentionPlan, dict[str, int]] | None:
    """Its plan for such a call, and the arguments' registers by name."""
    if not is_library_module(module) or (given := arguments_of(module, builder, arguments, keywords)) is None:
        return None
    tables = builder.kinds[given.get(TABLES, builder.none)]
    if type(tables) is not int and tables is not type(None):
        return None
    plan = _recognised(module, tables if type(tables) is int else None)
    # Without a kernel, only the usual rotary embedding keeps stock's bits.
    return (plan, given) if plan is not None and (fuses or plan.rotary in (None, RotaryStyle())) else None


class _Witness:
    """Stands for the cache and for attention, and notes the order in which they and the children are called."""

    def __init__(self, twin: Any) -> None:
        self.calls: list[tuple[str, Tensor]] = []
        self.cache_keywords: set[str] | None = None
        self.twin = twin
        vars(twin)[TRIAL] = self.attend
        for name, child in twin._modules.items():
            if child is not None:
                child.register_forward_pre_hook(lambda _, args, name=name: self.calls.append((name, args[0])))

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, **keywords: Any) -> tuple[Tensor, Tensor]:
        if layer_idx is not self.twin.layer_idx or keywords.keys() - {"kwargs"}:
            raise ValueError("no plan calls a cache like this")
        self.cache_keywords = set(keywords)
        return keys.flip(2), values * 2

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
        """Depends on every input, and on each option that is a number."""
        self.calls.append((_ATTENDED, q))
        self.heads, self.options = (q, k, v), {name: it for name, it in options.items() if name != "position_ids"}
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        factor = 1 + sum(it for it in options.values() if type(it) is float) + (mask is _MASK)
        return (q + k * factor - v * 0.7).transpose(1, 2)


@probe
def _recognised(attention: Any, table_width: int | None) -> AttentionPlan | None:
    twin = stand_in(attention)
    witness, names = _Witness(twin), parameters_of(attention)
    cache_name = next((name for name in CACHE_NAMES if name in names), None)
    width = next(filter(None, map(widths, attention._modules.values())))[0]

    def keywords(tokens: int) -> dict[str, Any]:
        # Far positions show a scale that grows with them.
        found: dict[str, Any] = {MASK: _MASK, "position_ids": torch.arange(tokens).expand(2, -1) * 10**6}
        if table_width is not None:
            found[TABLES] = noise(2, tokens, table_width, seed=1), noise(2, tokens, table_width, seed=2)
        return found | ({cache_name: witness} if cache_name else {})

    options = []
    for twin.training in (False, True):
        witness.calls.clear()
        _, _ = twin.forward(x := noise(2, 4, width), **keywords(4))
        options.append(witness.options)
    plan = _guess(twin, witness, x, options, cache_name)
    twin.forward(x.bfloat16(), **keywords(4))
    keeps_dtype, kwargs = witness.heads[0].dtype == torch.bfloat16, keywords(3)

    def ours(plan: AttentionPlan, x: Tensor) -> Tensor:
        builder = Builder([Tensor] * (1 + len(kwargs)))
        given = {name: number for number, name in enumerate(("x", *kwargs), 1)}

        def child(name: str, register: int) -> int:
            return builder.emit(lambda _, it: twin._modules[name](it), [register])

        result = emit_attention(builder, plan, 0, twin.training, given, child)
        return builder.finish(result).run(twin, None, [x, *kwargs.values()])[0]

    for style in _styles(table_width, plan.head_dim, keeps_dtype):
        guess = plan._replace(rotary=style)
        if agree(lambda x: twin.forward(x, **kwargs)[0], functools.partial(ours, guess), twin, noise(2, 3, width)):
            return guess
    return None


def _guess(twin: Any, witness: _Witness, x: Tensor, options: list[dict[str, Any]], cache_name: Any) -> AttentionPlan:
    """All but the rotary embedding. It raises if the module cannot have a plan."""
    at = [name for name, _ in witness.calls].index(_ATTENDED)
    inputs = tuple(name for name, it in witness.calls[:at] if it is x)
    norms = [(name, it) for name, it in witness.calls[:at] if it is not x]
    parameters = {id(it): name for name, it in vars(twin).items() if isinstance(it, Tensor)}
    learned = {option: parameters[id(it)] for option, it in options[0].items() if type(it) not in _PLAIN}
    if len(inputs) not in (1, 3) or len(norms) not in (0, 2) or len({it.shape[3] for it in witness.heads}) != 1:
        raise ValueError("it has other parts")
    evaluation, training = ({name: it for name, it in each.items() if name not in learned} for each in options)
    return AttentionPlan(
        inputs=inputs,
        norms=tuple(name for name, _ in norms),
        outputs=tuple(name for name, _ in witness.calls[at + 1 :]),
        widths=tuple(it.shape[1] * it.shape[3] for it in witness.heads),
        head_dim=witness.heads[0].shape[3],
        norms_heads=bool(norms) and norms[0][1].ndim == 4,
        rotary=None,
        options=(evaluation, training),
        learned=learned,
        cache_name=None if witness.cache_keywords is None else cache_name,
        tells_cache=bool(witness.cache_keywords),
    )


def _styles(table_width: int | None, head_dim: int, keeps_dtype: bool) -> Iterator[RotaryStyle | None]:
    for interleaved in (False, True) if table_width else ():
        for tables in ("channels", "pairs", "first half"):
            style = RotaryStyle(interleaved, tables, keeps_dtype)
            if style.turned(table_width) <= head_dim and style.turned(table_width) % 2 == 0:  # type: ignore[arg-type]
                yield style
    yield None
