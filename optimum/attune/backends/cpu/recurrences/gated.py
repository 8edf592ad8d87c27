"""Launches gated linear attention, of which wkv6 is one pass and gsa two."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...recurrence_kernels import Recurrence, state_dtype
from . import gated_kernels
from .lanes import LANES
from .launching import array, boundaries, by_token, launch, threads_for
from .pairs import CHUNK

# Backward holds the state before each chunk. Past this many numbers for one thread, it holds some and replays the rest.
HISTORY_ELEMENTS = 2**23


class Gradients(NamedTuple):
    queries: Tensor
    probes: Tensor  # empty unless asked for
    keys: Tensor
    values: Tensor
    log_decay: Tensor
    bonus: Tensor
    initial: Tensor


class Memory:
    """The states `[N, H, E, D]` that keys `[B, T, H, D]` and values `[B, T, H, E]` leave. Results are in `dtype`.

    With a `bonus` `[H, D]`, a query reads the state before its token, and its token weighted by the bonus. Without
    one it reads the state after its token.
    """

    def __init__(
        self, call: Recurrence, keys: Tensor, values: Tensor, log_decay: Tensor, initial: Tensor | None,
        scale: float = 1.0, bonus: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.dtype = dtype = state_dtype(call.inputs[0].dtype)
        self.keys, self.values, self.initial, self.sequences = keys, values, initial, call.sequences
        _, self.tokens, self.heads, self.d = keys.shape
        self.e = values.shape[3]
        writes = by_token(keys, dtype), by_token(values, dtype), by_token(log_decay, dtype)
        weights = np.ones_like(writes[0][0]) if bonus is None else array(bonus, dtype)
        self.arguments = boundaries(call), writes, weights, bonus is None, scale

    def read(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """`scale * state @ query` for each token, and the final state."""
        return self._forward(queries, False, self.e)

    def match(self, probes: Tensor) -> tuple[Tensor, Tensor]:
        """`scale * probe @ state` for each token, and the final state."""
        return self._forward(probes, True, self.d)

    def gradients(self, queries: Tensor, probes: Tensor, d_final: Tensor | None, of_probes: bool = False) -> Gradients:
        """Of the sum of `scale * probe @ state @ query`."""
        dtype = self.dtype
        likes = queries, probes if of_probes else probes[:0], self.keys, self.values, self.keys
        found = [like.new_empty(like.shape, dtype=dtype) for like in likes]
        d_queries, d_probes, *d_writes = (by_token(x, dtype) for x in found)
        d_bonus = queries.new_zeros(self.sequences, self.heads, self.d + -self.d % LANES, dtype=dtype)
        states, d_states = self._states(self.initial), self._states(d_final)
        chunks = -(-self.tokens // CHUNK)
        span = min(chunks, max(HISTORY_ELEMENTS // (max(self.d, LANES) * max(self.e, LANES)), math.isqrt(chunks)))
        self._launch(
            gated_kernels.backward, queries, by_token(probes, dtype), by_token(states, dtype), span,
            span + -(-chunks // span), d_queries, d_probes, tuple(d_writes), by_token(d_bonus, dtype),
            by_token(d_states, dtype),
        )  # fmt: skip
        return Gradients._make([*found, d_bonus[..., : self.d].sum(dim=0), d_states.transpose(1, 2)])

    def _forward(self, readers: Tensor, are_probes: bool, size: int) -> tuple[Tensor, Tensor]:
        out, states = readers.new_empty(*readers.shape[:3], size, dtype=self.dtype), self._states(self.initial)
        self._launch(
            gated_kernels.forward, readers, are_probes, by_token(out, self.dtype), by_token(states, self.dtype)
        )
        return out, states.transpose(1, 2)

    def _states(self, given: Tensor | None) -> Tensor:
        """A copy for a kernel to work in, with rows laid out as tokens are."""
        states = self.keys.new_empty(self.sequences, self.e, self.heads, self.d, dtype=self.dtype)
        return states.zero_() if given is None else states.copy_(given.transpose(1, 2))

    def _launch(self, kernel: Any, readers: Tensor, *rest: Any) -> None:
        threads = min(threads_for(3 * readers.shape[:3].numel() * self.d * self.e), self.sequences * self.heads)
        launch(kernel, threads, *self.arguments, by_token(readers, self.dtype), *rest)


def like_inputs(call: Recurrence, *gradients: Tensor) -> tuple[Tensor, ...]:
    """Without the gradients of an initial state that was not given."""
    return tuple(d.to(x.dtype).contiguous() for d, x in zip(gradients, call.inputs + call.state, strict=False))
