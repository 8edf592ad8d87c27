"""The tuned CPU path.

Attention is torch's fused kernel over the unmasked ranges, and tiles in cache for what it lacks. The recurrences are
Numba kernels, and nothing imports Numba until one could run.
"""

import functools
import importlib
import math

import torch
from torch import Tensor

from ..attention_kernels import AttentionProblem, KernelBackend
from ..base import Call, wrong_device
from ..loss_chunks import ChunkedLoss
from ..portable.attention import TiledAttention
from ..portable.tiles import Visibility
from ..recurrence_kernels import Kernels, RecurrenceKernels
from . import fused, plan, step

# With this few keys, copying the tiles' results together costs as much as the scores that they skip.
FEW_KEYS = 128
# Past this size, float32 `lse` is too coarse to give the weights back. A row whose bias is all -1e9 gets there.
_COARSE_LSE = 512.0


class CpuBackend(ChunkedLoss, RecurrenceKernels, KernelBackend):
    name = "cpu"
    planned_step = staticmethod(step.planned)

    def reasons(self, call: Call) -> list[str]:
        reasons = wrong_device(call, "cpu") + super().reasons(call)
        return reasons if reasons or call.operation in ("attention", "linear_cross_entropy") else _numba_reasons()

    def priority(self, call: Call) -> int | None:
        return 50

    def kernels(self, operation: str) -> Kernels:
        return _recurrence(operation)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool,
        scale: float,
        key_mask: Tensor | None,
        cu_seqlens: Tensor | None,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
        bias: Tensor | None,
        dropout: float,
    ) -> Tensor:
        # A compiled graph always holds the operation: choosing by length there would recompile as lengths change.
        if (
            not torch.compiler.is_compiling()
            and cu_seqlens is None
            and fused.can_express(q, v, scale, softcap, sinks, dropout)
            and _one_call_is_best(q, k, v, causal, key_mask, window, bias)
        ):
            return fused.in_one_call(q, k, v, causal, scale, key_mask, window, bias)
        return super().attention(
            q, k, v, causal=causal, scale=scale, key_mask=key_mask, cu_seqlens=cu_seqlens, window=window,
            softcap=softcap, sinks=sinks, bias=bias, dropout=dropout,
        )  # fmt: skip

    def attention_forward(self, problem: AttentionProblem) -> tuple[Tensor, Tensor]:
        with torch._C._DisableAutocast():
            visibility = Visibility(problem)
            regions = plan.regions(visibility)
            if _is_fusable(problem):
                out, lse = fused.forward(visibility, regions)
            else:
                out, lse = TiledAttention(visibility, isolates=False).forward(plan.cache_sized(visibility, regions))
            if _may_have_leaked(problem, out):
                return TiledAttention(visibility, isolates=True).forward(plan.cache_sized(visibility, regions))
            return out, lse

    def attention_backward(
        self, problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        with torch._C._DisableAutocast():
            visibility = Visibility(problem)
            regions = plan.regions(visibility, d_out)

            def in_tiles(isolates: bool) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
                tiles = plan.cache_sized(visibility, regions)
                return TiledAttention(visibility, isolates).backward(tiles, out, d_out, needs_d_bias)

            found: tuple[Tensor, Tensor, Tensor, Tensor | None]
            if _is_fusable(problem) and not needs_d_bias and (problem.bias is None or not _is_coarse(lse)):
                found = *fused.backward(visibility, regions, out, lse, d_out), None
            else:
                found = in_tiles(isolates=False)
            return in_tiles(isolates=True) if _may_have_leaked(problem, *found[:3]) else found


@functools.cache
def _recurrence(operation: str) -> Kernels:
    return importlib.import_module(".recurrences.wkv4" if operation == "wkv4" else ".recurrences.gated", __name__)


def _numba_reasons() -> list[str]:
    try:
        config = importlib.import_module("numba").config
    except (ImportError, OSError) as error:
        return [f"Numba cannot be imported: {error}"]
    return ["its kernels must be compiled, and NUMBA_DISABLE_JIT is set"] if config.DISABLE_JIT else []


def _is_fusable(problem: AttentionProblem) -> bool:
    return fused.can_express(problem.q, problem.v, problem.scale, problem.softcap, problem.sinks, problem.dropout)


def _may_have_leaked(problem: AttentionProblem, *results: Tensor) -> bool:
    """Whatever crosses an additive mask between packed sequences arrives as NaN, so finite results are sound."""
    return problem.cu_seqlens is not None and any(map(_has_nan, results))


def _has_nan(x: Tensor) -> bool:
    # One quick pass. A sum that overflows both ways is NaN too, which is likely only in float16.
    return math.isnan(x.amax() if x.dtype == torch.float16 else x.sum())


def _is_coarse(lse: Tensor) -> bool:
    return bool(((lse.abs() >= _COARSE_LSE) & lse.isfinite()).any())


def _one_call_is_best(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, key_mask: Tensor | None, window: int | None, bias: Tensor | None
) -> bool:
    """Decoding and small or dense calls have nothing to skip, and are spared the operation's overhead."""
    batch, q_len, heads, head_dim = q.shape
    _, k_len, kv_heads, _ = k.shape
    if torch.is_grad_enabled():
        trains = q.requires_grad or k.requires_grad or v.requires_grad
        if bias is not None and (trains or bias.requires_grad):
            return False
        if trains and fused.backward_dtype(q.dtype) != q.dtype:
            return False
    if key_mask is None and window is None and bias is None and (q_len == k_len or not causal):
        return not (causal and fused.strips_pay(batch * heads, q_len, head_dim))
    return k_len <= FEW_KEYS or batch * (heads * q_len + kv_heads * plan.KEY_LOAD) * k_len * head_dim < plan.SMALL_WORK
