"""Describes calls of the recurrences, and builds their tensors.

On a GPU each new combination of dtypes, widths and options is a compilation, so tests vary those sparingly.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.ops.targets import on_targets

OPERATIONS = ("wkv4", "wkv6", "gsa")
STATE_PARTS = {"wkv4": ("numerator", "denominator", "max"), "wkv6": ("state",), "gsa": ("keys", "values")}
STATE_PARTS["gated_delta_rule"] = ("state",)
DECAY = {"wkv4": "w", "wkv6": "w", "gsa": "g", "gated_delta_rule": "g"}

each_operation = pytest.mark.parametrize("operation", OPERATIONS)
each_gated_operation = pytest.mark.parametrize("operation", ["wkv6", "gsa"])
on_every_target = on_targets(lambda target: target.backend != "sdpa")
on_quick_targets = on_targets(lambda target: target.backend != "sdpa" and not target.interpreted)
on_gpu_kernels = on_targets(lambda target: target == ("triton", "cuda"))


def _at(index, value):
    """-0.1 everywhere but at one token, or for wkv4 at one channel."""

    def gates(usual, chance):
        axis = min(1, usual.ndim - 1)
        return torch.full_like(usual, -0.1).index_fill(axis, torch.tensor(min(index, usual.shape[axis] - 1)), value)

    return gates


def _any(usual, chance):
    choices = torch.tensor([0.0, -1e-6, -0.01, -0.5, -5.0, -20.0, -87.0, -104.0, -1e4, -1e30, -math.inf])
    return choices[(chance * len(choices)).long()].to(usual)


# From the usual log decays and as many uniform random numbers.
GATES = {
    "usual": lambda usual, chance: usual,
    "0": lambda usual, chance: usual * 0,
    "weak": lambda usual, chance: usual * 1e-4,
    "strong": lambda usual, chance: -(8 * chance - 2).exp(),
    "-3": lambda usual, chance: torch.full_like(usual, -3.0),
    "-9": lambda usual, chance: torch.full_like(usual, -9.0),
    "-inf": lambda usual, chance: torch.full_like(usual, -math.inf),
    "-100 at 16": _at(16, -100.0),
    "-1e6 at 5": _at(5, -1e6),
    "-inf at 63": _at(63, -math.inf),
    "2% at -1e4": lambda usual, chance: usual.masked_fill(chance <= max(0.02, chance.min()), -1e4),
    "2% at -inf": lambda usual, chance: usual.masked_fill(chance <= max(0.02, chance.min()), -math.inf),
    "any": _any,
}


def _amid_nan(x):
    buffer = x.new_full([size + 3 for size in x.shape], math.nan)
    return buffer[tuple(slice(1, -2) for _ in x.shape)].copy_(x)


def _reversed_axes(x):
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim > 2 else x,
    "reversed axes": _reversed_axes,
    "amid NaN": _amid_nan,
    "every other": lambda x: torch.stack([x, torch.full_like(x, math.nan)], dim=-1)[..., 0],
}

# From each token's place, as a share of the length, and a uniform random number.
PADDINGS = {
    "none": lambda place, chance: place >= 0,
    "all": lambda place, chance: place < 0,
    "left": lambda place, chance: place >= 0.6,
    "right": lambda place, chance: place < 0.3,
    "gap": lambda place, chance: (place < 0.1) | (place > 0.9),
    "holes": lambda place, chance: chance < 0.6,
}


class Call(NamedTuple):
    operation: str
    arguments: dict  # The operation's, all by keyword.
    seeds: dict  # The gradient of each result that the loss uses, by name. Empty for a call without gradients.
    invariant: bool  # Whether wkv4's state is judged as (mean, log weight), which do not depend on the choice of `max`.


@dataclass(frozen=True)
class Case:
    operation: str
    batch: int = 2
    length: int = 70
    channels: int = 40  # wkv4's
    heads: int = 2  # of keys and values
    group: int = 2  # gsa's query heads, or the delta rule's value heads, to each of those
    key_dim: int = 16
    value_dim: int = 64
    slots: int = 32
    gates: str = "usual"
    float32_gates: bool = False  # The decay, the bonus and `s`.
    large_keys: bool = False  # Near 100 and -100.
    normalizes: bool = True  # The delta rule's kernel does; else it is given unit keys.
    parallel_keys: bool = False  # The delta rule's, with beta near 2.
    state: bool = True
    final: bool = True
    packed: tuple = ()  # Lengths, instead of `batch` and `length`.
    padding: tuple = ()  # wkv4's, for each row. NaN lies under it.
    layout: str = "contiguous"
    scale: float | None = None
    loss: tuple | None = None  # The results that it uses; by default all. With none, the call has no gradients.

    def build(self, device, dtype, seed=0):
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        def uniform(*shape):
            return torch.rand(shape, generator=generator)

        def place(x, dtype):
            return LAYOUTS[self.layout](x.to(device, dtype))

        tokens = (1, sum(self.packed)) if self.packed else (self.batch, self.length)
        values, gates, parts = getattr(self, f"_{self.operation}")(tokens, normal, uniform)
        options = {"output_final_state": self.final} | ({} if self.scale is None else {"scale": self.scale})
        if self.operation == "gated_delta_rule":
            options["use_qk_l2norm_in_kernel"] = self.normalizes
        if self.packed:
            bounds = torch.tensor([0, *itertools.accumulate(self.packed)])
            options["cu_seqlens"] = bounds.to(device, torch.int32)
        if self.padding:
            shares = torch.arange(tokens[1]) / tokens[1]
            real = torch.stack([PADDINGS[kind](shares, uniform(tokens[1])) for kind in self.padding])
            values = {name: x.where(real[..., None], math.nan) for name, x in values.items()}
            options["key_mask"] = place(real, torch.bool)

        wide = torch.promote_types(dtype, torch.float32)
        arguments = {name: place(x, dtype) for name, x in values.items()}
        arguments |= {name: place(x, torch.float32 if self.float32_gates else dtype) for name, x in gates.items()}
        if self.state:
            state = tuple(place(part, wide) for part in parts)
            options["initial_state"] = state if len(state) > 1 else state[0]

        # Keys in half precision tie for the maximum, and over a long sequence it gathers rounding errors.
        invariant = self.operation == "wkv4" and (dtype != wide or tokens[1] > 1000)
        names = ("mean", "log_weight") if invariant else STATE_PARTS[self.operation]
        first, last = next(iter(values.values())), values["v"]
        first = last if self.operation == "gated_delta_rule" else first
        seeds = {"out": place(normal(*first.shape[:-1], last.shape[-1]), dtype)}
        if self.final:
            seeds |= {name: place(normal(*part.shape), wide) for name, part in zip(names, parts, strict=False)}
        seeds = seeds if self.loss is None else {name: seeds[name] for name in self.loss}
        return Call(self.operation, arguments | options, seeds, invariant)

    @property
    def _sequences(self):
        return len(self.packed) or self.batch

    def _decay(self, usual, uniform):
        return GATES[self.gates](usual, uniform(*usual.shape))

    def _wkv4(self, tokens, normal, uniform):
        k, v = normal(*tokens, self.channels), normal(*tokens, self.channels)
        if self.large_keys:  # Some channels stay high, some stay low, and the rest jump.
            k = k + 100 * (normal(*k.shape) + torch.linspace(-6, 6, self.channels)).sign()
        gates = {"w": self._decay(-(normal(self.channels) - 1).exp(), uniform), "u": normal(self.channels)}
        shape = (self._sequences, self.channels)
        return {"k": k, "v": v}, gates, (normal(*shape), 1 + uniform(*shape), 2 * normal(*shape))

    def _wkv6(self, tokens, normal, uniform):
        shape = (*tokens, self.heads, self.key_dim)
        values = {"r": normal(*shape), "k": normal(*shape), "v": normal(*shape[:3], self.value_dim)}
        gates = {"w": self._decay(-(normal(*shape) - 1).exp(), uniform), "u": normal(*shape[2:])}
        return values, gates, (normal(self._sequences, *shape[2:], self.value_dim),)

    def _gsa(self, tokens, normal, uniform):
        shape, rows = (*tokens, self.heads), (self._sequences, self.heads)
        values = {"q": normal(*tokens, self.heads * self.group, self.key_dim), "k": normal(*shape, self.key_dim)}
        values["v"] = normal(*shape, self.value_dim)
        g = self._decay(logsigmoid(normal(*shape, self.slots)) / 8, uniform)
        # Were the slots all alike, the gradients of q and k would be zero and tell nothing.
        s = (-g.expm1()).clamp_min(0.02) * (0.5 + uniform(*g.shape))
        state = normal(*rows, self.key_dim, self.slots), normal(*rows, self.slots, self.value_dim)
        return values, {"s": s, "g": g}, state

    def _gated_delta_rule(self, tokens, normal, uniform):
        keyed, shape = (*tokens, self.heads, self.key_dim), (*tokens, self.heads * self.group)
        q, k, v, beta = normal(*keyed), normal(*keyed), normal(*shape, self.value_dim), 2 * uniform(*shape)
        if self.parallel_keys:
            k, beta = k[:, :1] + k / 100, 2 - beta / 200
        values = {"q": q, "k": k if self.normalizes else torch.nn.functional.normalize(k, dim=-1), "v": v}
        gates = {"g": self._decay(logsigmoid(normal(*shape)) / 8, uniform), "beta": beta}
        return values, gates, (normal(self._sequences, shape[2], self.key_dim, self.value_dim),)
