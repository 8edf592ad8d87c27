"""The recurrences in plain PyTorch, a few heads at a time. The backward pass recomputes, so nothing is kept."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...._compat import DisableAutocast
from ...base import OPERATIONS
from ...kernels.recurrence import Recurrence, Tensors
from .chunks import chunks_of

# Heads are taken together until their inputs and their chunks' states hold about this many elements.
STRIP_ELEMENTS = 2**24


class StripKernels:
    """`maths` has `forward` and `backward` on chunks, the largest `CHUNK`, and each input's head axis in `HEAD_AXES`.

    A head of wkv4 is a channel, and a head of gsa is a key head with its queries.
    """

    def __init__(self, maths: Any, widening: int = 1) -> None:
        self.maths, self.widening = maths, widening

    def empty_kept(self, call: Recurrence) -> Tensors:
        return ()

    def forward(self, call: Recurrence) -> tuple[Tensor, Tensors, Tensors]:
        with DisableAutocast():
            if call.inputs[0].shape[1] == 1 and call.cu_seqlens is None:
                return *_one_token(call), ()
            out, final = call.empty_out(), call.empty_state() if call.output_final_state else ()
            call, chunks = _with_state(call), chunks_of(call, self.maths.CHUNK)
            for strip in _strips(call, chunks.count, self.widening):
                results = self.maths.forward(self._narrowed(call, strip), chunks)
                strip.fill((out, *final), (2, 1, 1, 1), results)
            return out, final, ()

    def backward(self, call: Recurrence, kept: Tensors, d_out: Tensor, d_final: Tensors) -> Tensors:
        with DisableAutocast():
            gradients = tuple(x.new_empty(x.shape) for x in call.inputs + call.state)
            call = _with_state(call)._replace(output_final_state=bool(d_final))
            d_final = d_final or tuple(part.zero_() for part in call.empty_state())
            chunks = chunks_of(call, self.maths.CHUNK)
            for strip in _strips(call, chunks.count, self.widening):
                d_results = strip.of(d_out, 2), tuple(strip.of(part, 1) for part in d_final)
                results = self.maths.backward(self._narrowed(call, strip), chunks, *d_results)
                strip.fill(gradients, (*self.maths.HEAD_AXES, 1, 1, 1), results)
            return gradients

    def _narrowed(self, call: Recurrence, strip: "_Strip") -> Recurrence:
        inputs = tuple(map(strip.of, call.inputs, self.maths.HEAD_AXES))
        return call._replace(inputs=inputs, state=tuple(strip.of(part, 1) for part in call.state))


class _Strip:
    def __init__(self, first: int, count: int, heads: int) -> None:
        self.first, self.count, self.heads = first, count, heads

    def of(self, x: Tensor, axis: int) -> Tensor:
        group = x.shape[axis] // self.heads
        return x if self.count == self.heads else x.narrow(axis, self.first * group, self.count * group)

    def fill(self, wholes: Tensors, axes: Sequence[int], parts: Tensors) -> None:
        """Parts of a state that nobody asked for come last, and are left out."""
        for whole, axis, part in zip(wholes, axes, parts, strict=False):
            self.of(whole, axis).copy_(part)


def _strips(call: Recurrence, chunks: int, widening: int) -> Iterator[_Strip]:
    batch, _, heads = call.inputs[1].shape[:3]
    states = batch * chunks * sum(part.shape[1:].numel() for part in call.state)
    count = max(STRIP_ELEMENTS * widening * heads // (states + sum(x.numel() for x in call.inputs)), 1)
    count = -(-heads // -(-heads // count))  # As many strips, of even widths.
    return (_Strip(first, min(count, heads - first), heads) for first in range(0, heads, count))


def _with_state(call: Recurrence) -> Recurrence:
    if call.state:
        return call
    fills = [part.fill for part in OPERATIONS[call.operation].state]
    return call._replace(state=tuple(map(Tensor.fill_, call.empty_state(), fills)))


def _one_token(call: Recurrence) -> tuple[Tensor, Tensors]:
    """The definition's own step takes the fewest operations."""
    operation = OPERATIONS[call.operation]
    is_bare = len(operation.state) == 1
    state = (call.state[0] if is_bare else call.state) if call.state else None
    options = {"initial_state": state, "output_final_state": True, "cu_seqlens": None, **call.options}
    out, final = operation.reference(*call.inputs, **options)
    parts = ((final,) if is_bare else final) if call.output_final_state else ()
    return out.contiguous(), tuple(part.contiguous() for part in parts)
