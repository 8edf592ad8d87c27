"""Attention modules that are projections, head norms and a rotary embedding around the attention interface."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...ops._fusing import fusing_backend
from ...ops._rotary import rotary, rotary_problem
from ..attention.forward import TRIAL, attention_forward
from ..calls import parameters_of
from ..configs import NAME
from ..probe import agree, noise, probe, stand_in, widths
from .norm import plan_norm
from .parts import Fusing, Part
from .projection import Projection

_SEPARATE, _JOINED, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("q_norm", "k_norm")
_CACHE_NAMES = ("cache", "past_key_values")


class _Habits(NamedTuple):
    """What a trial finds out about an attention module."""

    cache_name: str
    tells_cache: bool  # It hands its keywords to the cache.
    turns_part: bool  # It takes tables that are narrower than a head.


class AttentionPlan(NamedTuple):
    inputs: tuple[Projection, ...]  # of the queries, keys and values, or one for all
    output: Projection
    head_norms: tuple[Part, ...]
    head_dim: int
    query_width: int
    options: dict[str, Any]  # for the attention interface
    habits: _Habits

    def takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        tables = kwargs.get("position_embeddings")
        if x.ndim != 3 or type(tables) is not tuple or len(tables) != 2 or "attention_mask" not in kwargs:
            return False
        if any(name in kwargs for name in _CACHE_NAMES if name != self.habits.cache_name):
            return False
        shape = tables[0].shape
        fits = len(shape) == 3 and shape == tables[1].shape and shape[2] % 2 == 0
        return fits and (shape[2] == self.head_dim or (self.habits.turns_part and 0 < shape[2] < self.head_dim))

    def run(self, attention: Any, x: Tensor, fusing: Fusing | None, **kwargs: Any) -> tuple[Tensor, Any]:
        """`kwargs` are those that it `takes`."""
        if len(self.inputs) == 1:
            joined = self.inputs[0](x)
            kv_width = (joined.shape[-1] - self.query_width) // 2
            heads = joined.split([self.query_width, kv_width, kv_width], dim=-1)
        else:
            heads = [projection(x) for projection in self.inputs]
        shape = (*x.shape[:2], -1, self.head_dim)
        q, k, v = heads[0].view(shape), heads[1].view(shape), heads[2].view(shape)
        if self.head_norms:
            q, k = self.head_norms[0](q, fusing), self.head_norms[1](k, fusing)
        cos, sin = kwargs["position_embeddings"]
        q, k = _turned(q.transpose(1, 2), k.transpose(1, 2), cos, sin, fusing)
        out, weights = self.attend(attention, q, k, v.transpose(1, 2), kwargs)
        return self.output(out.reshape(*x.shape[:2], -1)), weights

    def attend(self, attention: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
        """From `[B, H, T, D]`, through the cache, to `[B, T, H, D]`."""
        kwargs = dict(kwargs)
        del kwargs["position_embeddings"]
        mask, cache = kwargs.pop("attention_mask"), kwargs.pop(self.habits.cache_name, None)
        if cache is not None:
            k, v = cache.update(k, v, attention.layer_idx, **({"kwargs": kwargs} if self.habits.tells_cache else {}))
        return attention_forward(attention, q, k, v, mask, **self.options, **kwargs)


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, fusing: Fusing | None) -> tuple[Tensor, Tensor]:
    if (
        fusing
        and rotary_problem(q, k, cos, sin) is None
        and (backend := fusing_backend("rotary", fusing.request, q, cos))
    ):
        return rotary(q, k, cos, sin, backend=backend)
    # Stock's bits in fewer operations: the halves trade places in one roll, and the table takes the sign.
    width = cos.shape[2]
    sin = sin * _signs(width, sin.dtype, sin.device)
    if sin.shape[0] != 1:  # One row's tables broadcast over the heads as they are.
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if width == q.shape[3]:
        return q * cos + q.roll(width // 2, -1) * sin, k * cos + k.roll(width // 2, -1) * sin
    parts = (x.split([width, x.shape[3] - width], -1) for x in (q, k))
    q, k = (torch.cat([x * cos + x.roll(width // 2, -1) * sin, rest], -1) for x, rest in parts)
    return q, k


@functools.cache
def _signs(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False), _compat.DisableTorchDispatch():  # It outlives whatever mode is open now.
        return torch.tensor([-1] * (width // 2) + [1] * (width // 2), dtype=dtype, device=device)


def plan_attention(attention: Any) -> AttentionPlan | None:
    names = attention._modules.keys() - set(_HEAD_NORMS)
    if names not in ({*_SEPARATE, "o_proj"}, {*_JOINED, "o_proj"}) or "config" not in vars(attention):
        return None
    if _compat.implementation_of(attention.config) != NAME or (habits := _recognised(attention)) is None:
        return None
    plan = _plan(attention, habits, [Part.of(it, plan_norm) for it in _head_norms(attention)])
    # A family may put the heads first before it norms them, which a hook would see.
    return plan if all(norm.plan for norm in plan.head_norms) else None


def _head_norms(attention: Any) -> list[Any]:
    return [attention._modules[name] for name in _HEAD_NORMS if name in attention._modules]


def _plan(attention: Any, habits: _Habits, head_norms: list[Part]) -> AttentionPlan:
    parts = attention._modules
    options = {"scaling": attention.scaling, "dropout": attention.attention_dropout if attention.training else 0.0}
    if (softcap := getattr(attention, "attn_logit_softcapping", None)) is not None:
        options["softcap"] = softcap
    inputs = tuple(Projection(parts[name]) for name in (_SEPARATE if "q_proj" in parts else _JOINED))
    output = parts["o_proj"]
    query_width = (widths(output) or output.widths)[0]
    return AttentionPlan(
        inputs, Projection(output), tuple(head_norms), attention.head_dim, query_width, options, habits
    )


_TRIAL_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool, device="cpu")


def _trial_attention(q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Tensor:
    """Depends on every input and on each option that attention heeds."""
    if any(options.get(name) is not None for name in ("is_causal", "position_bias", "s_aux", "sinks", "indices")):
        raise ValueError("an option that no plan passes")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    factor = 1 + options.get("dropout", 0.0) + (options.get("softcap") or 0.0) + (mask is _TRIAL_MASK)
    return (q * options["scaling"] + k * factor - v * 0.7).transpose(1, 2)


class _TrialCache:
    def update(self, keys: Tensor, values: Tensor, layer_idx: int, **keywords: Any) -> tuple[Tensor, Tensor]:
        self.keywords, self.layer_idx = set(keywords), layer_idx
        return keys.flip(2), values * 2


@probe
def _recognised(attention: Any) -> _Habits | None:
    twin, cache = stand_in(attention), _TrialCache()
    vars(twin)[TRIAL] = _trial_attention
    cache_name = next(name for name in _CACHE_NAMES if name in parameters_of(attention))
    x = noise(2, 3, widths(attention.o_proj)[1])  # type: ignore[index]
    # Far positions show a scale that grows with them.
    common = {"attention_mask": _TRIAL_MASK, "position_ids": torch.arange(3).expand(2, 3) * 10**6, cache_name: cache}

    def tried(width: int, habits: _Habits) -> bool:
        kwargs = {**common, "position_embeddings": (noise(2, 3, width, seed=1), noise(2, 3, width, seed=2))}
        norms = [Part(it, None) for it in _head_norms(twin)]

        def ours(x: Tensor) -> Tensor:
            return _plan(twin, habits, norms).run(twin, x, None, **kwargs)[0]

        return agree(lambda x: twin.forward(x, **kwargs)[0], ours, twin, x)

    _, _ = twin.forward(x, **common, position_embeddings=(noise(2, 3, twin.head_dim),) * 2)
    habits = _Habits(cache_name, "kwargs" in cache.keywords, turns_part=False)
    if cache.keywords - {"kwargs"} or cache.layer_idx is not twin.layer_idx or not tried(twin.head_dim, habits):
        return None
    try:
        return habits._replace(turns_part=tried(twin.head_dim // 4 * 2, habits))
    except RuntimeError:
        return habits
