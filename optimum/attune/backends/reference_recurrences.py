"""The definition of each recurrence: one token's step, and a loop over tokens."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .recurrence_kernels import EMPTY_MAX, state_dtype

State = tuple[Tensor, ...]
Step = Callable[..., tuple[Tensor, State]]  # (state, *one token of each input) -> (output, next state)


class ReferenceRecurrences:
    def wkv4(
        self, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *, initial_state: State | None, output_final_state: bool,
        cu_seqlens: Tensor | None, key_mask: Tensor | None,
    ) -> tuple[Tensor, State | None]:  # fmt: skip
        w, u = w.to(state_dtype(k.dtype)), u.to(state_dtype(k.dtype))

        def step(state: State, k: Tensor, v: Tensor, real: Tensor) -> tuple[Tensor, State]:
            numerator, denominator, top = state
            real = real > 0
            k, v = k.where(real, 0.0), v.where(real, 0.0)
            scale = torch.maximum(top, k + u).detach()  # It cancels.
            past, present = torch.exp(top - scale), torch.exp(k - scale + u)
            out = (past * numerator + present * v) / (past * denominator + present)
            next_top = torch.maximum(top + w, k)
            # In this order a small decay survives beside a large maximum.
            past, present = torch.exp(top - next_top + w), torch.exp(k - next_top)
            following = (past * numerator + present * v, past * denominator + present, next_top)
            return out.where(real, 0.0), tuple(new.where(real, old) for new, old in zip(following, state, strict=True))

        if initial_state is None:
            zeros = _zeros(k, cu_seqlens, k.shape[2])
            initial_state = (zeros, zeros, zeros + EMPTY_MAX)
        real = k.new_ones(k.shape[:2]) if key_mask is None else key_mask
        out, state = _loop(step, initial_state, (k, v, real[..., None]), v, cu_seqlens)
        return out, state if output_final_state else None

    def wkv6(
        self, r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *, scale: float, initial_state: Tensor | None,
        output_final_state: bool, cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        bonus = u.to(state_dtype(r.dtype))[..., None]

        def step(state: State, r: Tensor, k: Tensor, v: Tensor, w: Tensor) -> tuple[Tensor, State]:
            (memory,) = state  # [B, H, K, V]
            token = k[..., None] * v[..., None, :]
            out = scale * (r[..., None] * (memory + bonus * token)).sum(dim=-2)
            return out, (w.exp()[..., None] * memory + token,)

        if initial_state is None:
            initial_state = _zeros(r, cu_seqlens, *k.shape[2:], v.shape[3])
        out, (state,) = _loop(step, (initial_state,), (r, k, v, w), v, cu_seqlens)
        return out, state if output_final_state else None

    def gsa(
        self, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor, *, scale: float, initial_state: State | None,
        output_final_state: bool, cu_seqlens: Tensor | None,
    ) -> tuple[Tensor, State | None]:  # fmt: skip
        kv_heads, slots = s.shape[2:]
        group = q.shape[2] // kv_heads

        def step(state: State, q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Tensor) -> tuple[Tensor, State]:
            keys = state[0] * g.exp()[..., None, :] + k[..., None] * s[..., None, :]  # [B, Hkv, K, M]
            values = state[1] * g.exp()[..., None] + s[..., None] * v[..., None, :]  # [B, Hkv, M, V]
            weights = (scale * q.unflatten(1, (kv_heads, group)) @ keys).softmax(dim=-1)  # [B, Hkv, group, M]
            return (weights @ values).flatten(1, 2), (keys, values)

        if initial_state is None:
            keys = _zeros(q, cu_seqlens, kv_heads, k.shape[3], slots)
            initial_state = (keys, _zeros(q, cu_seqlens, kv_heads, slots, v.shape[3]))
        out, state = _loop(step, initial_state, (q, k, v, s, g), v.repeat_interleave(group, dim=2), cu_seqlens)
        return out, state if output_final_state else None


def _zeros(first: Tensor, cu_seqlens: Tensor | None, *sizes: int) -> Tensor:
    sequences = first.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return first.new_zeros(sequences, *sizes, dtype=state_dtype(first.dtype))


def _loop(step: Step, state: State, inputs: State, like_out: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, State]:
    """Run `step` over each sequence. `like_out` stands for the output where there is no token."""
    tokens = list(zip(*(x.to(state[0].dtype).unbind(dim=1) for x in inputs), strict=True))
    spans: Any = [(slice(None), (0, len(tokens)))]
    if cu_seqlens is not None:
        spans = [(slice(n, n + 1), span) for n, span in enumerate(itertools.pairwise(cu_seqlens.tolist()))]
    outs, finals = [], []
    for rows, (start, end) in spans:
        current = tuple(part[rows] for part in state)
        for token in tokens[start:end]:
            out, current = step(current, *token)
            outs.append(out)
        finals.append(current)
    out = torch.stack(outs, dim=1).to(like_out.dtype) if outs else like_out * 0
    return out, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
