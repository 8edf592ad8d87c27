"""Draws each row's token without sorting its SCORES [B, V]. A program has one row.

It draws from all tokens, and sums the weight of those that rank above the one drawn. If that puts it outside the
nucleus, so is all below it, and the next draw is among those above. Each draw is in proportion to the weights, and is
from a set that holds the whole nucleus, so the one that is kept has the nucleus's distribution.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base import Sampling
from ..launching import INTERPRETER, card, ceil_div, dense, kernel, launch


class Spec(NamedTuple):
    vocabulary: int
    lanes: int  # Token t belongs to lane t % lanes.
    depth: int  # covers a lane's tokens
    warps: int
    stages: int = 1


@triton.jit
def _weights(scores, tokens, top, cooling, floor, floor_token, SPEC: tl.constexpr):
    """Zero unless the token ranks above the floor. Of equal scores the later token does, as after a stable sort."""
    x = tl.load(scores + tokens, mask=tokens < SPEC.vocabulary, other=-float("inf")).to(tl.float32)
    return tl.where((x > floor) | ((x == floor) & (tokens > floor_token)), tl.exp((x - top) * cooling), 0.0)


@triton.jit
def _pick(weights, places, chance):
    """The first place at which the running sum passes that share of the whole; or by rounding, the last with weight."""
    passes = (tl.cumsum(weights, 0) > chance * tl.sum(weights, 0)) & (weights > 0)
    return tl.min(tl.where(passes, places, tl.max(tl.where(weights > 0, places, 0), 0)), 0)


@triton.jit
def _draw(scores, top, cooling, floor, floor_token, seed, number, SPEC: tl.constexpr):
    """One of the tokens above the floor, and their whole weight."""
    LANES: tl.constexpr = SPEC.lanes
    lanes = tl.arange(0, LANES)
    sums = tl.zeros([LANES], tl.float32)
    for first in tl.range(0, SPEC.vocabulary, LANES, loop_unroll_factor=4):
        sums += _weights(scores, first + lanes, top, cooling, floor, floor_token, SPEC)
    tokens = _pick(sums, lanes, tl.rand(seed, 2 * number)) + tl.arange(0, SPEC.depth) * LANES
    weights = _weights(scores, tokens, top, cooling, floor, floor_token, SPEC)
    return _pick(weights, tokens, tl.rand(seed, 2 * number + 1)), tl.sum(sums, 0)


@kernel
def sample_kernel(
    SCORES, p_floors, SEEDS, OUT, cooling: tl.float32, top_p: tl.float32, min_p: tl.float32, SPEC: tl.constexpr
):
    """A row's floor is its lowest score that counts. A row that is no distribution gets -1."""
    LANES: tl.constexpr = SPEC.lanes
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    scores, seed = SCORES + row.to(tl.int64) * SPEC.vocabulary, tl.load(SEEDS + row)
    tops = tl.full([LANES], -float("inf"), tl.float32)
    for first in tl.range(0, SPEC.vocabulary, LANES, loop_unroll_factor=4):
        x = tl.load(scores + first + lanes, mask=first + lanes < SPEC.vocabulary, other=-float("inf")).to(tl.float32)
        tops = tl.maximum(tops, tl.where(x == x, x, float("inf")))
    top = tl.max(tops, 0)
    floor = tl.full([], -float("inf"), tl.float32) if p_floors is None else tl.load(p_floors + row).to(tl.float32)
    number = tl.zeros([], tl.int32)
    token, whole = _draw(scores, top, cooling, floor, -1, seed, number, SPEC)
    is_sound = tl.abs(top) < float("inf")
    is_open = is_sound & ((top_p < 1.0) | (min_p > 0.0))
    while is_open:
        number += 1
        score = tl.load(scores + token).to(tl.float32)
        other, above = _draw(scores, top, cooling, score, token, seed, number, SPEC)
        is_open = (above > 0) & (((top_p < 1.0) & (above >= top_p * whole)) | (tl.exp((score - top) * cooling) < min_p))
        token = tl.where(is_open, other, token)
    tl.store(OUT + row, tl.where(is_sound, token, -1))


@functools.cache
def _spec(device: torch.device, vocabulary: int) -> Spec:
    lanes = max(16, min(16 if card(device) == INTERPRETER else 8192, triton.next_power_of_2(vocabulary)))
    return Spec(vocabulary, lanes, max(2, triton.next_power_of_2(ceil_div(vocabulary, lanes))), max(4, lanes // 256))


def sample(scores: Tensor, sampling: Sampling) -> Tensor:
    (batch, vocabulary), (temperature, top_k, top_p, min_p) = scores.shape, sampling
    floors = scores.topk(top_k, sorted=False).values.amin(1) if 0 < top_k < vocabulary else None
    seeds = torch.randint(2**62, (batch,), device=scores.device)  # So torch's seed decides.
    out = torch.empty_like(seeds)
    tensors = dense(scores), floors, seeds, out
    launch(sample_kernel, batch, _spec(scores.device, vocabulary), tensors, 1 / temperature, top_p, min_p)
    return out
