"""The recurrences as sums over pairs of tokens, with no loop over time. Every step is in the first input's dtype."""

import functools
import itertools
import math

import torch
from torch import einsum


def _log_left(gates):
    """`[T + 1, T + 1, ...]`: the log of what is left after i tokens of source j: the state, then token j - 1."""
    index = torch.arange(len(gates) + 1, device=gates.device).view(-1, *[1] * gates.ndim)
    steps = torch.cat([gates.new_zeros(1, *gates.shape[1:]), gates])[:, None]
    after, source = index, index.transpose(0, 1)
    return steps.where(after > source, 0.0).cumsum(0).where(after >= source, -math.inf)


def _wkv4(k, v, w, u, state, scale):
    empty = torch.zeros_like(w), torch.zeros_like(w), torch.full_like(w, max(-1e38, torch.finfo(w.dtype).min))
    numerator, denominator, top = state or empty
    logits = _log_left(w.expand_as(k)) + torch.cat([top[None], k])  # [T + 1, T + 1, C]
    values, counts = torch.cat([numerator[None], v]), torch.cat([denominator[None], torch.ones_like(v)])
    past, present = torch.cat([logits[:-1], (k + u)[:, None]], dim=1).softmax(1).split([len(k) + 1, 1], dim=1)
    out = ((past * values).sum(1) + present[:, 0] * v) / ((past * counts).sum(1) + present[:, 0])
    top = logits[-1].amax(0)
    weights = (logits[-1] - top).exp()
    return out, ((weights * values).sum(0), (weights * counts).sum(0), top)


def _wkv6(r, k, v, w, u, state, scale):
    memory = state[0] if state else k.new_zeros(*k.shape[1:], v.shape[2])
    left = _log_left(w).exp()  # [T + 1, T + 1, H, K]
    scores = einsum("ihk,ijhk->ijh", r, left[:-1, 1:] * k)
    out = einsum("ijh,jhv->ihv", scores, v) + einsum("ihk,hkv->ihv", r * left[:-1, 0], memory)
    out = out + (r * u * k).sum(-1, keepdim=True) * v
    return scale * out, (memory * left[-1, 0, ..., None] + einsum("jhk,jhv->hkv", k * left[-1, 1:], v),)


def _gsa(q, k, v, s, g, state, scale):
    heads, slots = s.shape[1:]
    keys, values = state or (k.new_zeros(heads, k.shape[2], slots), k.new_zeros(heads, slots, v.shape[2]))
    q = scale * q.unflatten(1, (heads, -1))  # [T, Hkv, group, K]
    left = _log_left(g).exp()  # [T + 1, T + 1, Hkv, M]
    share, old = left[:, 1:] * s, left[:, 0]
    scores = einsum("ijhg,ijhm->ihgm", einsum("ihgk,jhk->ijhg", q, k), share[1:])
    weights = (scores + einsum("ihgk,hkm->ihgm", q, keys) * old[1:, :, None]).softmax(-1)
    out = einsum("ijhg,jhv->ihgv", einsum("ihgm,ijhm->ijhg", weights, share[1:]), v)
    out = out + einsum("ihgm,hmv->ihgv", weights * old[1:, :, None], values)
    keys = keys * old[-1, :, None] + einsum("jhk,jhm->hkm", k, share[-1])
    return out.flatten(1, 2), (keys, values * old[-1, ..., None] + einsum("jhm,jhv->hmv", share[-1], v))


def _gated_delta_rule(q, k, v, g, beta, state, scale, normalizes):
    """It has no sum over pairs short of a matrix's inverse, so this one is the loop."""
    q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() if normalizes else x for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (q, k))
    memory, outs = state[0] if state else k.new_zeros(v.shape[1], k.shape[3], v.shape[2]), [v[:0]]
    for query, key, value, decay, strength in zip(q, k, v[:, :, None], g.exp(), beta, strict=True):
        memory = memory * decay[:, None, None]
        memory = memory + key.mT @ (strength[:, None, None] * (value - key @ memory))
        outs.append(scale * (query @ memory).transpose(0, 1))
    return torch.cat(outs), (memory,)


def closed_form(*, initial_state=None, output_final_state=False, cu_seqlens=None, key_mask=None, scale=None, **inputs):
    """Takes the keyword arguments of any of the recurrences."""
    form = _wkv6 if "r" in inputs else _gsa if "q" in inputs else _wkv4
    if "beta" in inputs:
        form = functools.partial(_gated_delta_rule, normalizes=inputs.pop("use_qk_l2norm_in_kernel"))
    dtype, (batch, tokens) = inputs["k"].dtype, inputs["k"].shape[:2]
    scale = inputs["k"].shape[-1] ** -0.5 if scale is None else scale
    parts = [initial_state] if isinstance(initial_state, torch.Tensor) else initial_state or ()
    bounds = [row * tokens for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    outs, finals, places = [], [], []
    for n, span in enumerate(itertools.pairwise(bounds)):
        real = torch.arange(*span, device=inputs["k"].device)
        real = real if key_mask is None else real[key_mask.flatten()[real]]
        sequence = {name: (x.flatten(0, 1)[real] if x.ndim > 2 else x).to(dtype) for name, x in inputs.items()}
        out, final = form(**sequence, state=[part[n].to(dtype) for part in parts], scale=scale)
        outs.append(out), finals.append(final), places.append(real)
    out = torch.cat(outs)
    out = out.new_zeros(batch * tokens, *out.shape[1:]).index_copy(0, torch.cat(places), out)
    state = [torch.stack(part).to(torch.promote_types(dtype, torch.float32)) for part in zip(*finals, strict=True)]
    state = tuple(state) if len(state) > 1 else state[0]
    return out.unflatten(0, (batch, tokens)), state if output_final_state else None
