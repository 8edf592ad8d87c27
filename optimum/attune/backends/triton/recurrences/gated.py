"""Launches the kernels of gated linear attention. `chunks.py` names the tensors."""

import torch
from torch import Tensor

from ...kernels.recurrence import Recurrence
from ..launching import card, ceil_div, launch, tf32_allowed
from . import chunks, patterns
from .calls import boundaries, kept_slots, slot_count
from .gated_kernels import by_a_kernel, by_gated_kernel
from .plain_kernels import by_x_kernel, by_y_kernel
from .specs import PatternSpec, chunk_spec, shape_of
from .state_kernel import state_kernel

CHUNK: int = chunks.CHUNK.value
# Cutting a walk into segments doubles its work, so it must win more than that.
FEWEST_SEGMENTS, MOST_SEGMENTS, SHORTEST_SEGMENT = 3, 32, 4 * CHUNK
WALKS_PER_MULTIPROCESSOR = 2


def empty_pairs(call: Recurrence) -> Tensor:
    return call.inputs[0].new_empty(*call.inputs[0].shape[:3], CHUNK)


def empty_patterns(call: Recurrence) -> Tensor:
    return call.inputs[0].new_empty(patterns.COUNT, CHUNK, CHUNK)


def empty_states(call: Recurrence, b: Tensor, y: Tensor) -> Tensor:
    dtype = torch.bfloat16 if y.dtype == torch.bfloat16 else torch.float32  # They outgrow float16's range.
    return b.new_empty(kept_slots(call, CHUNK), *b.shape[2:], y.shape[3], dtype=dtype)


def keeps_states(b: Tensor) -> bool:
    """The chunks' states are kept for the backward pass if they are no larger than y. Else it walks them again."""
    return b.shape[3] <= CHUNK


def make_patterns(call: Recurrence) -> Tensor:
    """Made for each call: a tensor kept between calls would be unsafe across streams and in CUDA graphs."""
    table = empty_patterns(call)
    launch(patterns.patterns_kernel, patterns.COUNT, PatternSpec(), (table,), int(call.operation == "gsa"))
    return table


class GatedAttention:
    """The sum of `chunks.py` for one b, y and gates. It starts from `initial`, which is [D, M] if `swapped`.

    All tensors are dense, and any a has the dtype of b.
    """

    def __init__(
        self, call: Recurrence, patterns: Tensor, b: Tensor, y: Tensor, gates: Tensor, initial: Tensor | None,
        scale: float, bonus: Tensor | None = None, swapped: bool = False,
    ) -> None:  # fmt: skip
        self.call, self.b, self.y, self.gates, self.initial = call, b, y, gates, initial
        self.patterns, self.scale, self.bonus, self.swapped = patterns, scale, bonus, swapped
        _, tokens, heads, gated = b.shape
        first = call.inputs[0]
        group, scores = first.shape[2] // heads, call.operation == "gsa"
        self.shape = shape_of(heads, group, gated, y.shape[3], first.dtype, tf32_allowed(), scores)
        self.cu_seqlens, self.sizes = boundaries(call), (call.sequences, tokens)
        self.chunks = slot_count(call, CHUNK)

    def states(self, final: Tensor | None = None) -> Tensor:
        """The state before each chunk. That after each sequence is written to `final`."""
        return self._walk("states", self.b, self.y, self.initial, final)

    def d_states(self, a: Tensor, x: Tensor, d_final: Tensor | None, d_initial: Tensor | None) -> Tensor:
        """The gradient of the state after each chunk. That of the initial state is written to `d_initial`."""
        return self._walk("d_states", a, x, d_final, d_initial)

    def _walk(self, kernel: str, gated: Tensor, plain: Tensor, first: Tensor | None, last: Tensor | None) -> Tensor:
        spec = chunk_spec(kernel, self.shape)
        batch, tokens = gated.shape[:2]
        tiles = spec.heads * spec.m_blocks * spec.d_blocks
        room = card(gated.device).multiprocessors * WALKS_PER_MULTIPROCESSOR // (batch * tiles)
        segments = min(room, MOST_SEGMENTS, tokens // SHORTEST_SEGMENT)
        split = segments >= FEWEST_SEGMENTS
        segment = ceil_div(tokens, CHUNK * (segments if split else 1)) * CHUNK
        slots = slot_count(self.call, segment)

        states = empty_states(self.call, self.b, self.y)
        decays = sums = gated.new_empty(slots if split else 1, spec.heads, spec.gated, dtype=torch.float32)
        if split:
            sums = decays.new_empty(*decays.shape, spec.plain)
        # What is absent is told by a flag, so that one compiled kernel serves every call.
        edges = (decays if first is None else first, decays if last is None else last)
        flags = (int(first is not None), int(last is not None), int(self.swapped))
        tensors = (gated, plain, self.gates, self.patterns, states, sums, decays, *edges, self.cu_seqlens)
        for summing in (1, 0) if split else (0,):
            launch(state_kernel, slots * tiles, spec, tensors, *self.sizes, segment, summing, *flags, self.scale)
        return states

    def by_x(self, a: Tensor, states: Tensor, pairs: Tensor | None) -> Tensor:
        """Also fills `pairs`, for `by_y`."""
        spec = chunk_spec("by_x", self.shape)
        out = self.y.new_empty(*a.shape[:3], spec.plain)
        tensors = (a, self.b, self.gates, self.patterns, self.y, states, out, pairs, self.bonus, self.cu_seqlens)
        launch(by_x_kernel, self.chunks * spec.all_heads, spec, tensors, *self.sizes, self.scale)
        return out

    def by_y(self, x: Tensor, d_states: Tensor, pairs: Tensor) -> Tensor:
        spec = chunk_spec("by_y", self.shape)
        out = self.y.new_empty(self.y.shape)
        tensors = (self.b, self.gates, self.patterns, x, d_states, pairs, out, self.cu_seqlens)
        launch(by_y_kernel, self.chunks * spec.heads, spec, tensors, *self.sizes)
        return out

    def by_a(self, x: Tensor, states: Tensor) -> Tensor:
        spec = chunk_spec("by_a", self.shape)
        out = x.new_empty(*x.shape[:3], spec.gated, dtype=self.b.dtype if spec.softmax else torch.float32)
        tensors = (self.b, self.gates, self.patterns, x, self.y, states, out, self.cu_seqlens)
        launch(by_a_kernel, self.chunks * spec.all_heads * spec.m_blocks, spec, tensors, *self.sizes, self.scale)
        return out

    def by_gated(
        self, a: Tensor, x: Tensor, states: Tensor, d_states: Tensor, results: tuple[Tensor | None, Tensor, Tensor],
        others: tuple[Tensor | None, Tensor | None] = (None, None), d_bonus: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Write the derivatives by a, b and the gates to `results`, with `others` added to the last two."""
        spec = chunk_spec("by_gated", self.shape)
        tensors = (a, self.b, self.gates, self.patterns, x, self.y, states, d_states, *results, *others, d_bonus)
        programs = self.chunks * spec.heads * spec.m_blocks
        launch(by_gated_kernel, programs, spec, (*tensors, self.bonus, self.cu_seqlens), *self.sizes, self.scale)
