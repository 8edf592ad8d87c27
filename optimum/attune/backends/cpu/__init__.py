"""The tuned CPU path.

Attention is torch's fused kernel over the unmasked ranges, and tiles in cache for what it lacks. The recurrences are
Numba kernels, and nothing imports Numba until one could run.
"""

import importlib

import torch
from torch import Tensor

from ..base import Backend, Call, wrong_device
from ..kernels.attention import attention_method
from ..kernels.recurrence import recurrence_method
from ..kernels.refusals import transform_reasons
from ..kernels.token_scores import ChunkedScores
from . import fused, plan, step

# With this few keys, copying the tiles' results together costs as much as the scores that they skip.
FEW_KEYS = 128


class CpuBackend(ChunkedScores, Backend):
    name = "cpu"
    wkv4 = recurrence_method(name, "wkv4", f"{__name__}.recurrences.wkv4")
    wkv6 = recurrence_method(name, "wkv6", f"{__name__}.recurrences.gated")
    gsa = recurrence_method(name, "gsa", f"{__name__}.recurrences.gated")
    gated_delta_rule = recurrence_method(name, "gated_delta_rule", f"{__name__}.recurrences.gated_delta_rule")
    _attention_in_tiles = attention_method(name, f"{__name__}.attention")
    planned_step = staticmethod(step.planned)

    def reasons(self, call: Call) -> list[str]:
        reasons = wrong_device(call, "cpu") + transform_reasons(call)
        return (
            reasons
            if reasons or call.operation in ("attention", "linear_cross_entropy", "token_log_probs")
            else _numba_reasons()
        )

    def priority(self, call: Call) -> int | None:
        return 50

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
        return self._attention_in_tiles(
            q, k, v, causal=causal, scale=scale, key_mask=key_mask, cu_seqlens=cu_seqlens, window=window,
            softcap=softcap, sinks=sinks, bias=bias, dropout=dropout,
        )  # fmt: skip


def _numba_reasons() -> list[str]:
    try:
        config = importlib.import_module("numba").config
    except (ImportError, OSError) as error:
        return [f"Numba cannot be imported: {error}"]
    return ["its kernels must be compiled, and NUMBA_DISABLE_JIT is set"] if config.DISABLE_JIT else []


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
