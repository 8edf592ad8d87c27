"""Attention's kernels: torch's fused one over the unmasked ranges, and tiles in cache for what it lacks."""

import math

import torch
from torch import Tensor

from ..._compat import DisableAutocast
from ..kernels.attention import AttentionProblem
from ..portable.attention import TiledAttention
from ..portable.tiles import Visibility
from . import fused, plan

# Past this size, float32 `lse` is too coarse to give the weights back. A row whose bias is all -1e9 gets there.
_COARSE_LSE = 512.0


def forward(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    with DisableAutocast():
        visibility = Visibility(problem)
        regions = plan.regions(visibility)
        if _is_fusable(problem):
            out, lse = fused.forward(visibility, regions)
        else:
            out, lse = TiledAttention(visibility, isolates=False).forward(plan.cache_sized(visibility, regions))
        if _may_have_leaked(problem, out):
            return TiledAttention(visibility, isolates=True).forward(plan.cache_sized(visibility, regions))
        return out, lse


def backward(
    problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    with DisableAutocast():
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
