"""Attention modules that are projections, norms and a rotary embedding around the attention interface."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import EncoderDecoderCache

from ... import _compat
from ...ops._cached_attention import cached_attention_backend
from ...ops._chain import Callee
from ...ops._fusing import fusing_backend
from ...ops._rotary import RotaryStyle, rotary
from ...runtime.mask import Mask
from ...runtime.slots import Slots
from ..attention.forward import EXTRAS, attention_forward
from ..attention.passes import may_have_passes, passes_for
from ..calls import parameters_of
from ..configs import NAME
from .builder import Builder
from .parts import Fusing
from .program import Call

CACHE_NAMES = ("cache", "past_key_values")
TABLES, MASK = "position_embeddings", "attention_mask"
UNDERSTOOD = frozenset({TABLES, MASK, "position_ids", "use_cache", "output_attentions", *CACHE_NAMES})


class AttentionPlan(NamedTuple):
    """Its children are named in the order in which it calls them."""

    inputs: tuple[str, ...]  # the projections of the queries, keys and values, or one for all
    norms: tuple[str, ...]  # of the queries and keys, or none
    outputs: tuple[str, ...]
    widths: tuple[int, ...]  # of the queries, keys and values
    head_dim: int
    norms_heads: bool  # It norms each head, and not the whole width.
    rotary: RotaryStyle | None
    options: tuple[dict[str, Any], dict[str, Any]]  # for the attention interface, in evaluation and in training
    learned: dict[str, str]  # its further options, which are parameters of the module
    cache_name: str | None
    tells_cache: bool  # It hands its keywords to the cache.


def arguments_of(module: Any, builder: Builder, arguments: list[int], keywords: tuple[str, ...]) -> Any:
    """Their registers by name, with "x" for the first, if this may be a plain call of patched self-attention."""
    config, names = vars(module).get("config"), parameters_of(module)
    if config is None or MASK not in names or module._buffers or _compat.implementation_of(config) != NAME:
        return None
    positional = len(arguments) - len(keywords)
    given = dict(zip((*names[:positional], *keywords), arguments, strict=False))
    if len(given) != len(arguments) or names[0] not in given:
        return None
    x = given.pop(names[0])
    for name, register in given.items():
        is_stray = name in CACHE_NAMES and (name not in names or builder.kinds[register] is EncoderDecoderCache)
        if (is_stray or (name in names and name not in UNDERSTOOD)) and not builder.is_none(register):
            return None
    return {"x": x, **{name: it for name, it in given.items() if name in UNDERSTOOD or name not in names}}


def emit_attention(
    builder: Builder, plan: AttentionPlan, owner: int, training: bool, given: dict[str, int],
    child: Callable[[str, int], int],
) -> tuple[int, int]:  # fmt: skip
    """The registers of the result and of the weights. `owner` is the module's, and `child` emits a call of a child."""
    given = dict(given)
    x, tables, mask = (given.pop(name, builder.none) for name in ("x", TABLES, MASK))
    cache = given.pop(plan.cache_name or "", builder.none)
    heads = [child(name, x) for name in plan.inputs]
    if len(heads) == 1:
        heads = list(builder.emit(functools.partial(_split, plan.widths), heads, ("split", (), plan.widths), results=3))
    for index, it in enumerate(heads):
        has_norm = index < len(plan.norms)
        it = child(plan.norms[index], it) if has_norm and not plan.norms_heads else it
        it = builder.emit(functools.partial(_heads, plan.head_dim), [it], ("heads", (), plan.head_dim))
        it = child(plan.norms[index], it) if has_norm and plan.norms_heads else it
        heads[index] = builder.emit(_swap, [it], ("swap", ()))
    attend = functools.partial(_attend, plan, plan.options[training], tuple(given))
    if builder.is_token:
        attend, heads = functools.partial(_attend_token, attend), [tables, *heads]
    elif plan.rotary is not None:
        cos, sin = builder.emit(_pair, [tables], results=2, comes_first=True)
        turn, step = functools.partial(_turned, plan.rotary), ("rotary", (), plan.rotary, 2)
        heads[:2] = builder.emit(turn, [*heads[:2], cos, sin], step, results=2, label="rotary embedding")
    is_function = not (builder.is_token or plan.learned or plan.options[training].get("dropout"))
    call = Call(slice(1, 4), functools.partial(_callee, attend)) if is_function else None
    out, weights = builder.emit(
        attend, [owner, *heads, mask, cache, *given.values()], results=2, is_pure=False, call=call
    )
    out = builder.emit(_merge, [out], ("merge", ()))
    for name in plan.outputs:
        out = child(name, out)
    return out, weights


def _pair(fusing: Fusing | None, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return tables


def _split(widths: tuple[int, ...], fusing: Fusing | None, x: Tensor) -> Any:
    return x.split(widths, dim=-1)


def _heads(dim: int, fusing: Fusing | None, x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, dim))


def _swap(fusing: Fusing | None, x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _merge(fusing: Fusing | None, x: Tensor) -> Tensor:
    return x.flatten(2)


def _attend(
    plan: AttentionPlan, options: dict[str, Any], names: tuple[str, ...], fusing: Fusing | None, attention: Any,
    q: Tensor, k: Tensor, v: Tensor, mask: Any, cache: Any, *others: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """From `[B, H, T, D]`, through the cache, to `[B, T, H, D]`."""
    kwargs = dict(zip(names, others, strict=True))
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, **({"kwargs": kwargs} if plan.tells_cache else {}))
    if plan.learned:
        options = options | {option: getattr(attention, name) for option, name in plan.learned.items()}
    return attention_forward(attention, q, k, v, mask, **kwargs | options)


def _callee(attend: Any, needs_passes: bool, attention: Any, mask: Any, cache: Any, *others: Any) -> Callee | None:
    """`attend` as a function of `[B, T, H, D]`."""
    if needs_passes and not may_have_passes(mask):
        return None
    _, options, names = attend.args
    options = dict(zip(names, others, strict=True)) | options

    def run(*heads: Tensor) -> Tensor:
        return attend(None, attention, *[it.transpose(1, 2) for it in heads], mask, cache, *others)[0]

    return Callee(run, lambda q, k, v: passes_for(attention, q, k, v, mask, options))


def _attend_token(
    attend: Any, fusing: Fusing | None, attention: Any, tables: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any,
    cache: Any, *others: Any,
) -> tuple[Tensor, Any]:  # fmt: skip
    """`_turned` and `attend` as one operation, where the call is plain."""
    (plan, options, names), backend = attend.args, None
    options, (cos, sin) = dict(zip(names, others, strict=True)) | options, tables if plan.rotary else (None, None)
    slots = None if cache is None or type(mask) is not Mask else cache.layers[attention.layer_idx]
    is_plain = not plan.learned and all(options.get(it) is None for it in EXTRAS - {"softcap"})
    if fusing and is_plain and not options.get("dropout") and isinstance(slots, Slots):
        style, scale = plan.rotary or RotaryStyle(), options.get("scaling") or plan.head_dim**-0.5
        if slots.ring is mask.ring and not mask.ring.has_holes and mask.built is None:
            backend = cached_attention_backend(fusing.request, q, k, v, slots.keys, cos, style)
    if backend is None:
        q, k = (q, k) if plan.rotary is None else _turned(plan.rotary, fusing, q, k, *tables)
        return attend(fusing, attention, q, k, v, mask, cache, *others)
    held = slots.keys, slots.values, mask.ring.lengths  # type: ignore[union-attr]
    return backend.cached_attention(
        q, k, v, *held, cos, sin, scale=scale, softcap=options.get("softcap"), style=style
    ), None


def _turned(style: RotaryStyle, fusing: Fusing | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    backend = fusing and fusing_backend("rotary", fusing.request, q, cos, style.features())
    if backend or style != RotaryStyle():
        return rotary(q, k, cos, sin, style=style, backend=backend or "reference")
    # Stock's bits in fewer operations: the halves trade places in one roll, and the table takes the sign.
    width = cos.shape[2]
    sin = sin * _signs(width, sin.dtype, sin.device)
    if sin.shape[0] != 1:  # One row's tables broadcast over the heads as they are.
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if width == q.shape[3]:
        return q * cos + q.roll(width // 2, -1) * sin, k * cos + k.roll(width // 2, -1) * sin
    parts = (x.split([width, x.shape[3] - width], -1) for x in (q, k))
    return [torch.cat([x * cos + x.roll(width // 2, -1) * sin, rest], -1) for x, rest in parts]


@functools.cache
def _signs(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), _compat.DisableTorchDispatch():  # It outlives whatever mode is open now.
        return torch.tensor([-1] * (width // 2) + [1] * (width // 2), dtype=dtype, device=device)
