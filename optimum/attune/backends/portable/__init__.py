"""The fallback that makes any device work: plain PyTorch in linear memory, with no host read."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..attention_kernels import AttentionProblem, KernelBackend
from ..base import Call
from ..loss_chunks import ChunkedLoss
from ..recurrence_kernels import Kernels, RecurrenceKernels
from . import recurrences
from .attention import TiledAttention
from .tiles import Tile, Visibility, size, whole

# A strip holds about this many scores, in enough rows to keep its matrix products efficient, and in few enough
# that little of it lies beyond a causal or window edge.
STRIP_SCORES = 2**25
MIN_ROWS, MAX_ROWS = 16, 256


def _strips(visibility: Visibility) -> Iterator[Tile]:
    """They depend on the shapes alone, never on a tensor's values."""
    tile = whole(visibility.problem)
    scores_per_row = size(tile.batch) * visibility.problem.q.shape[2] * size(tile.keys)
    return visibility.strips(tile, min(max(STRIP_SCORES // scores_per_row, MIN_ROWS), MAX_ROWS))


class PortableBackend(ChunkedLoss, RecurrenceKernels, KernelBackend):
    name = "portable"

    def priority(self, call: Call) -> int | None:
        return 10

    def kernels(self, operation: str) -> Kernels:
        return recurrences.KERNELS[operation]

    def attention_forward(self, problem: AttentionProblem) -> tuple[Tensor, Tensor]:
        with torch._C._DisableAutocast():
            attention = TiledAttention(Visibility(problem), isolates=problem.cu_seqlens is not None)
            return attention.forward(_strips(attention.visibility))

    def attention_backward(
        self, problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        with torch._C._DisableAutocast():
            attention = TiledAttention(Visibility(problem), isolates=problem.cu_seqlens is not None)
            return attention.backward(_strips(attention.visibility), out, d_out, needs_d_bias)
