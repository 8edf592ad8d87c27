"""The gated delta rule as matrix products over chunks, in plain PyTorch. Tensors are `[chunks, lanes, C, ...]`.

A lane is one value head of one row. Within a chunk of C tokens that starts from the state S:

    inverse = (I + strictly_lower(decays * k k^T * beta[j]))^-1
    errors  = inverse (v - since * k S)            each token's v - k S, just before its update
    out     = since * q S + lower(decays * q k^T * beta[j]) errors
    S'      = since[-1] * S + (until * beta * k)^T errors

Each decay is the exponential of a sum of gates, never of a difference of sums, so none is lost and -inf gives 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...base import L2_NORM_EPS

# Given a chunk's index and what the walk brings to it, what it starts from: a new sequence has a state of its own.
Restart = Callable[[int, Tensor], Tensor]


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def _inverse(lower: Tensor) -> Tensor:
    """`(I + lower)^-1`, by doubling its finished diagonal blocks. Powers of `lower` overflow for parallel keys."""
    size = lower.shape[-1]
    index = torch.arange(size, dtype=torch.int32, device=lower.device)
    apart = index[:, None] ^ index  # Its highest bit is the size of the largest blocks that part a row from a column.
    inverse = (apart == 0).to(lower.dtype) - lower * (apart == 1)
    for half in (2**level for level in range(1, (size - 1).bit_length())):
        inverse = inverse - inverse @ (lower * ((apart >= half) & (apart < 2 * half))) @ inverse
    return inverse


def _row_products(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


def _added(total: Tensor, left: Tensor, right: Tensor, alpha: int = 1) -> Tensor:
    return total.flatten(0, 1).baddbmm(left.flatten(0, 1), right.flatten(0, 1), alpha=alpha).view(total.shape)


class DeltaChunks:
    """`g` and `beta` are `[chunks, lanes, C, 1]`, and everything is zero where there is no token."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, normalizes: bool
    ) -> None:
        self.norms = [(_row_products(x, x) + L2_NORM_EPS).rsqrt() for x in (q, k)] if normalizes else []
        self.q, self.k = (q * self.norms[0], k * self.norms[1]) if normalizes else (q, k)
        self.v, self.beta, self.scale = v, beta, scale
        index = torch.arange(g.shape[2], dtype=torch.int32, device=g.device)
        self.is_earlier, is_lower = index[:, None] > index, index[:, None] >= index  # [i, j]: j is before i
        self.decays = torch.where(self.is_earlier, g, 0.0).cumsum(dim=2).exp() * is_lower
        self.since, self.until = g.cumsum(dim=2).exp(), self.decays[:, :, -1, :, None]
        self.qk = self.q @ self.k.mT * self.decays
        self.kk = self.k @ self.k.mT * self.decays * self.is_earlier
        self.inverse = _inverse(self.kk * beta.mT)
        self.reads, self.writes = self.k * self.since, self.k * (self.until * beta)

    def walk(self, state: Tensor, restart: Restart | None = None) -> list[Tensor]:
        """Finds each chunk's errors and first state. Returns the state after each chunk."""
        states, errors, after = [], [], []
        for index, (v, reads, inverse, writes, decay) in enumerate(self._each(self.v)):
            state = restart(index, state) if restart else state
            states.append(state)
            errors.append(inverse @ torch.baddbmm(v, reads, state, alpha=-1))
            state = (state * decay).baddbmm(writes.mT, errors[-1])
            after.append(state)
        self.states, self.errors = torch.stack(states), torch.stack(errors)
        return after

    def out(self) -> Tensor:
        return _added(self.q @ self.states * (self.since * self.scale), self._scores(), self.errors)

    def walk_back(self, d_out: Tensor, d_state: Tensor, restart: Restart | None = None) -> list[Tensor]:
        """After `walk`. Returns the gradient of the state before each chunk."""
        self.d_out = d_out
        chunks = self._each(self._scores().mT @ d_out)
        read = (self.q * (self.since * self.scale)).mT @ d_out
        d_states, d_values, before = [], [], []
        for index, (d_errors, reads, inverse, writes, decay) in reversed(list(enumerate(chunks))):
            d_state = restart(index, d_state) if restart else d_state
            d_states.append(d_state)
            d_values.append(inverse.mT @ torch.baddbmm(d_errors, writes, d_state))
            d_state = torch.addcmul(read[index], d_state, decay).baddbmm(reads.mT, d_values[-1], alpha=-1)
            before.append(d_state)
        self.d_states, self.d_v = torch.stack(d_states[::-1]), torch.stack(d_values[::-1])
        return before[::-1]

    def gradients(self) -> Gradients:
        """After `walk_back`. A gate's is the sum over the paths that cross it, so nothing has to cancel."""
        q, k, beta = self.q, self.k, self.beta
        by_q, by_k = self.d_out @ self.errors.mT * self.scale, self.d_v @ self.errors.mT
        d_q, d_read = self.d_out @ self.states.mT * (self.since * self.scale), self.d_v @ self.states.mT * self.since
        d_written = self.errors @ self.d_states.mT * self.until
        paths, to_state = by_q * self.qk - by_k * self.kk, _row_products(d_written, k)
        from_state = _row_products(d_q, q) - _row_products(d_read, k)
        across = (self.states * self.d_states).sum(dim=(2, 3), keepdim=True) * self.since[:, :, -1:]

        # [i, t]: the paths that cross gate t and end at token i, or if that is earlier, start there.
        is_before = self.is_earlier.mT
        crossing = paths * beta.mT @ is_before.to(paths.dtype) + from_state
        d_g = torch.where(is_before, to_state * beta, crossing).sum(dim=2)[..., None] + across
        d_beta = paths.sum(dim=2)[..., None] + to_state

        weights = self.decays * beta.mT
        d_qk, d_kk = by_q * weights, by_k * weights * self.is_earlier
        d_q = _added(d_q, d_qk, k)
        d_k = _added(_added(d_written * beta - d_read, d_qk.mT, q), d_kk + d_kk.mT, k, alpha=-1)
        if self.norms:
            d_q, d_k = (
                torch.addcmul(d_x, x, _row_products(d_x, x), value=-1) * norm
                for d_x, x, norm in zip((d_q, d_k), (q, k), self.norms, strict=True)
            )
        return Gradients(d_q, d_k, self.d_v, d_g, d_beta)

    def _scores(self) -> Tensor:
        return self.qk * (self.beta.mT * self.scale)

    def _each(self, values: Tensor) -> list[tuple[Tensor, ...]]:
        parts = (values, self.reads, self.inverse, self.writes, self.since[:, :, -1:])
        return list(zip(*(x.unbind() for x in parts), strict=True))
