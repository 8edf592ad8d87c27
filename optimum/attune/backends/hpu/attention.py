"""Attention through FusedSDPA, within its constraints, in static shapes and with no host read."""

import math
from typing import Any

import torch
from torch import Tensor

from ..kernels.attention import with_positive_scale
from ..kernels.masks import visible_keys

# Intel's own value: -inf can break a slice of keys that is wholly masked.
HIDDEN = -1e9


def fused_attention(
    fused_sdpa: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    window: int | None,
    bias: Tensor | None,
    dropout: float,
) -> Tensor:
    q_len, k_len = q.shape[1], k.shape[1]
    q, scale = with_positive_scale(q, scale)
    if dropout == 1.0:  # The kernel would divide by 1 - dropout.
        v, dropout = v * 0.0, 0.0

    mask = blind = None
    # The kernel's causality starts at the top left, and does not combine with a mask.
    if (causal and q_len != k_len) or any(x is not None for x in (key_mask, cu_seqlens, window, bias)):
        rows_differ = causal or window is not None or cu_seqlens is not None
        visible = visible_keys(q_len if rows_differ else 1, k_len, causal, window, key_mask, cu_seqlens, q.device)
        mask, blind = _finite_mask(visible, bias, q)
        causal = False

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    # Only these eleven arguments keep their places across the bridge's releases.
    out = fused_sdpa.apply(q, k, v, mask, dropout, causal, scale, "None", None, None, "left")
    return (out if blind is None else out.masked_fill(blind, 0.0)).transpose(1, 2)


def _finite_mask(visible: Tensor, bias: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    """An additive mask whose every row peaks at 0, and which rows see no key, as bool `[..., 1]`.

    The kernel does not define a wholly masked row, so such a row is left open and its output is to be zeroed.
    """
    if bias is None:
        blind = ~visible.any(dim=-1, keepdim=True)
        mask = q.new_full(visible.shape, HIDDEN).masked_fill(visible | blind, 0.0)
    else:
        visible = visible & ~(bias <= torch.finfo(bias.dtype).min)
        blind = ~visible.any(dim=-1, keepdim=True)
        scores = torch.where(visible, bias.detach().float(), -math.inf).masked_fill(blind, 0.0)
        # Softmax ignores the shift, which keeps hidden keys below visible ones however low their bias is.
        mask = (scores - scores.amax(dim=-1, keepdim=True)).clamp_min(HIDDEN).to(q.dtype)
    batch, q_len = q.shape[:2]
    _, heads, rows, keys = mask.shape
    # The layouts that it takes: [B, 1, 1, Tk], [B, 1, Tq, Tk] and [B, H, Tq, Tk].
    return mask.expand(batch, heads, rows if heads == 1 else q_len, keys), blind
