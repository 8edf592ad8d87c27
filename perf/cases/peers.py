"""PyTorch's and transformers' ways to compute attention, each given every advantage that a user could give it.

Each function prepares its masks once, off the clock, and returns the call that computes `[B, T, H, Dv]`.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from .problem import Problem

Attend = Callable[[], Tensor]
FUSED_KERNELS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def _heads_first(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    return problem.q.transpose(1, 2), problem.k.transpose(1, 2), problem.v.transpose(1, 2)


def sdpa(problem: Problem) -> Attend:
    """Whichever kernel torch picks, with a mask only where a flag cannot say it."""
    shape = problem.shape
    mask = problem.bias
    if shape.window:
        hidden = ~problem.visible(shape.length)
        mask = torch.zeros_like(hidden, dtype=shape.dtype).masked_fill(hidden, -math.inf)
    return lambda: scaled_dot_product_attention(
        *_heads_first(problem),
        attn_mask=mask,
        dropout_p=shape.dropout,
        is_causal=mask is None,
        enable_gqa=shape.heads != shape.kv_heads,
    ).transpose(1, 2)


def fused_sdpa(kernel: SDPBackend, problem: Problem) -> Attend:
    return sdpa_kernel(kernel)(sdpa(problem))


def masked_sdpa(problem: Problem) -> Attend:
    """What a stock transformers model runs on a padded batch."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask = problem.visible(problem.shape.length)[None, None]
    if problem.key_mask is not None:
        mask = mask & problem.key_mask[:, None, None, :]
    layer = SimpleNamespace(num_key_value_groups=problem.shape.heads // problem.shape.kv_heads, is_causal=True)
    return lambda: sdpa_attention_forward(layer, *_heads_first(problem), mask)[0]  # type: ignore[arg-type]


def flash_varlen(problem: Problem) -> Attend:
    """The kernel under `torch.nn.attention.varlen`, without that wrapper's overhead."""
    bounds, longest = problem.cu_seqlens, max(problem.lengths)

    def attend() -> Tensor:
        # squeeze, since the backward of indexing would copy each gradient.
        q, k, v = problem.q.squeeze(0), problem.k.squeeze(0), problem.v.squeeze(0)
        out = torch.ops.aten._flash_attention_forward(q, k, v, bounds, bounds, longest, longest, 0.0, True, False)[0]
        return out.unsqueeze(0)

    return attend


def flex_rule(problem: Problem) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """FlexAttention's mask. It hides padded queries too, which a key mask cannot."""
    lengths = torch.tensor(problem.lengths, dtype=torch.int32, device=problem.device)
    if problem.key_mask is not None:
        return lambda row, head, query, key: (key <= query) & (query < lengths[row])
    if problem.cu_seqlens is not None:
        starts = problem.cu_seqlens[:-1].repeat_interleave(lengths)
        return lambda row, head, query, key: (key <= query) & (key >= starts[query])
    return lambda row, head, query, key: key <= query


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    # With fullgraph, running out of recompilations raises; without, it would time the slow eager fallback.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)  # type: ignore[return-value]


def flex(problem: Problem) -> Attend:
    rows, tokens = problem.q.shape[:2]
    mask_rows = None if problem.key_mask is None else rows
    blocks = create_block_mask(flex_rule(problem), mask_rows, None, tokens, tokens, device=problem.device)
    compiled = _compiled_flex()
    return lambda: compiled(*_heads_first(problem), block_mask=blocks, enable_gqa=True).transpose(1, 2)
