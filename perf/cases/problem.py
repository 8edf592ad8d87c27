"""The inputs of one attention benchmark, and its right answer."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import Call, Disagreement, ragged_lengths, real_tokens, relative_error, require_close

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    layout: str = "dense"  # Or ragged lengths, "padded" on the right or "packed" into one row.
    value_dim: int | None = None
    window: int | None = None
    dropout: float = 0.0
    learned_bias: bool = False  # As in T5's encoder, and so the one shape that is not causal.


class Problem:
    """Tensors are `[B, T, H, D]`, as they leave a model's projections."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.causal = not shape.learned_bias
        dense = shape.layout == "dense"
        self.lengths = [shape.length] * shape.batch if dense else ragged_lengths(shape.batch, shape.length)
        self.key_mask = real_tokens(self.lengths, device) if shape.layout == "padded" else None
        self.cu_seqlens = None
        tokens = (shape.batch, shape.length)
        if shape.layout == "packed":
            self.cu_seqlens = torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)
            tokens = (1, sum(self.lengths))

        generator = torch.Generator(device).manual_seed(0)
        random = functools.partial(torch.randn, generator=generator, device=device, dtype=shape.dtype)
        value_dim = shape.value_dim or shape.head_dim
        self.q = random(*tokens, shape.heads, shape.head_dim, requires_grad=True)
        self.k = random(*tokens, shape.kv_heads, shape.head_dim, requires_grad=True)
        self.v = random(*tokens, shape.kv_heads, value_dim, requires_grad=True)
        self.leaves = [self.q, self.k, self.v]
        self.bias = None
        if shape.learned_bias:
            self.bias = random(1, shape.heads, shape.length, shape.length, requires_grad=True)
            self.leaves.append(self.bias)
        self.grad_out = random(*tokens, shape.heads, value_dim)
        if self.key_mask is not None:
            self.grad_out *= self.key_mask[:, :, None, None]  # No loss comes from padding.

    def step(self, attend: Callable[[], Tensor], backward: bool) -> Call:
        """A call that returns the output, and then the gradients if `backward`."""

        def call() -> tuple[Tensor, ...]:
            out = attend()
            return (out, *torch.autograd.grad(out, self.leaves, self.grad_out)) if backward else (out,)

        return call

    def visible(self, length: int) -> Tensor:
        """Bool `[T, T]`: which keys each query of one sequence sees."""
        mask = torch.ones(length, length, dtype=torch.bool, device=self.device)
        mask = mask.tril() if self.causal else mask
        return mask.triu(1 - self.shape.window) if self.shape.window else mask

    def _real(self, x: Tensor) -> Tensor:
        return x.detach().flatten(0, 1) if self.key_mask is None else x.detach()[self.key_mask]

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        """The output and gradients of the real tokens by the definition, in float32, one sequence at a time."""
        parts = [self._real(x).float().split(self.lengths) for x in (self.q, self.k, self.v, self.grad_out)]
        bias = [] if self.bias is None else [self.bias.detach().float().requires_grad_()]
        answers = []
        for *qkv, grad_out in zip(*parts, strict=True):
            q, k, v = (x.clone().requires_grad_() for x in qkv)
            keys, values = (x.repeat_interleave(self.shape.heads // self.shape.kv_heads, dim=1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, keys) * self.shape.head_dim**-0.5
            scores = scores + bias[0][0] if bias else scores
            weights = scores.masked_fill(~self.visible(len(q)), -math.inf).softmax(-1)
            out = torch.einsum("hqk,khd->qhd", weights, values)
            answers.append((out.detach(), *torch.autograd.grad(out, [q, k, v, *bias], grad_out)))
        columns = list(zip(*answers, strict=True))
        return [*map(torch.cat, columns[:4]), *(torch.stack(column).sum(0) for column in columns[4:])]

    def verify(self, results: tuple[Tensor, ...]) -> dict[str, Any]:
        actual = [*map(self._real, results[:4]), *results[4:]]
        if not self.shape.dropout:
            return require_close(actual, self.expected[: len(actual)], TOLERANCE[self.shape.dtype])
        # Rivals drop different weights, but all must stray from the undropped result by the same amount.
        usual = math.sqrt(self.shape.dropout / (1 - self.shape.dropout))
        errors = [relative_error(*pair) for pair in zip(actual, self.expected, strict=False)]
        if not all(usual / 1.5 < error < usual * 1.5 for error in errors):
            raise Disagreement(f"dropout moved the results by {errors}, where about {usual:.2f} is right")
        return {}
