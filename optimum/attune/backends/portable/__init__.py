"""The fallback that makes any device work: plain PyTorch in linear memory, with no host read."""

from collections.abc import Iterator

from torch import Tensor

from ..._compat import DisableAutocast
from ..base import Backend, Call
from ..kernels.attention import AttentionProblem, attention_method
from ..kernels.recurrence import recurrence_method
from ..kernels.refusals import transform_reasons
from ..kernels.token_scores import ChunkedScores
from .attention import TiledAttention
from .recurrences import StripKernels, gated_delta_rule, gsa, wkv4, wkv6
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


class _AttentionInStrips:
    def forward(self, problem: AttentionProblem) -> tuple[Tensor, Tensor]:
        with DisableAutocast():
            attention = TiledAttention(Visibility(problem), isolates=problem.cu_seqlens is not None)
            return attention.forward(_strips(attention.visibility))

    def backward(
        self, problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        with DisableAutocast():
            attention = TiledAttention(Visibility(problem), isolates=problem.cu_seqlens is not None)
            return attention.backward(_strips(attention.visibility), out, d_out, needs_d_bias)


class PortableBackend(ChunkedScores, Backend):
    name = "portable"
    attention = attention_method(name, _AttentionInStrips())
    wkv4 = recurrence_method(name, "wkv4", StripKernels(wkv4))
    wkv6 = recurrence_method(name, "wkv6", StripKernels(wkv6))
    gsa = recurrence_method(name, "gsa", StripKernels(gsa))
    gated_delta_rule = recurrence_method(name, "gated_delta_rule", StripKernels(gated_delta_rule))

    def reasons(self, call: Call) -> list[str]:
        return transform_reasons(call)

    def priority(self, call: Call) -> int | None:
        return 10
