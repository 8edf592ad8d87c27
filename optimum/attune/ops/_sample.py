"""Draws a token for each row of scores, from the distribution that transformers' warpers leave."""

import math

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation, Sampling

__all__ = ["Sampling", "sample"]


def sample(scores: Tensor, sampling: Sampling, backend: str | None = None) -> Tensor:
    """From `[B, V]` to int64 `[B]`. A row with NaN, with +inf or with only -inf gets -1."""
    chosen = registry.select(("sample", scores.device, scores.dtype, 0, 0), (), backend)
    return chosen.sample(scores, sampling)  # type: ignore[attr-defined]


def probabilities(scores: Tensor, sampling: Sampling) -> Tensor:
    temperature, top_k, top_p, min_p = sampling
    ranked, order = (scores.double() / temperature).sort(stable=True)
    if 0 < top_k < scores.shape[1]:
        ranked = ranked.masked_fill(ranked < ranked[:, -top_k, None], -math.inf)
    shares = ranked.softmax(1)
    above = shares.flip(1).cumsum(1).flip(1) - shares
    shares = shares * ((above == 0) | (above < top_p)) * (shares >= min_p * shares[:, -1:])
    return torch.empty_like(shares).scatter_(1, order, shares / shares.sum(1, keepdim=True))


def _reference(scores: Tensor, sampling: Sampling) -> Tensor:
    shares = probabilities(scores, sampling)
    return torch.multinomial(shares.nan_to_num(1.0), 1)[:, 0].masked_fill(shares.isnan().any(1), -1)


registry.declare(Operation("sample", _reference))
