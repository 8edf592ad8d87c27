"""Attention through FusedSDPA, within its constraints, in static shapes and with no host read."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..base import SharedMask
from ..kernels.attention import with_positive_scale
from ..kernels.masks import visible_keys
from .window import window_arguments

# Intel's own value: -inf can break a slice of keys that is wholly masked.
HIDDEN = -1e9
_CHANNELS = 8  # that a head grows by to carry the padding. One would do, and leave its size odd.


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
    shared: SharedMask | None = None,
) -> Tensor:
    shape, q_len, k_len = q.shape[:3], q.shape[1], k.shape[1]
    q, scale = with_positive_scale(q, scale)
    if dropout == 1.0:  # The kernel would divide by 1 - dropout.
        v, dropout = v * 0.0, 0.0
    shared = shared or SharedMask()

    # The kernel's causality starts at the top left, and does not combine with a mask.
    is_causal = causal and q_len == k_len and cu_seqlens is None and bias is None
    own_window = window_arguments(fused_sdpa, q, k, v, window) if is_causal and window is not None else None
    is_causal = is_causal and (window is None or own_window is not None)
    mask = blind = None
    if is_causal and key_mask is not None:
        for_q, for_k, blind = shared.get(_padding_channels, key_mask, window, scale, q.dtype)
        q, k = (torch.cat([x, more.expand(-1, -1, x.shape[2], -1)], dim=3) for x, more in ((q, for_q), (k, for_k)))
    elif not is_causal and (causal or any(x is not None for x in (key_mask, cu_seqlens, window, bias))):
        q, k, v = (x.reshape(shared.rows, -1, *x.shape[2:]) if shared.rows > 1 else x for x in (q, k, v))
        sizes = (*q.shape[:3], k.shape[1])
        mask, blind = shared.get(_mask, sizes, causal, window, key_mask, cu_seqlens, bias, q.dtype, q.device)

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    # The first eleven arguments keep their places across the bridge's releases.
    out = fused_sdpa.apply(q, k, v, mask, dropout, is_causal, scale, "None", *(own_window or (None, None, "left")))
    out = (out if blind is None else out.masked_fill(blind, 0.0)).transpose(1, 2)
    return out if shared.rows == 1 else out.reshape(*shape, -1)


def _padding_channels(key_mask: Tensor, window: int | None, scale: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """More channels for the queries and the keys, whose product is the padding's mask; and the queries that see no key.

    So the causal kernel runs on padding of any pattern. Its `valid_seq_len` would not do: that is for inference alone,
    leaves padded queries undefined, and only a host read could tell that the padding is all on one side.
    """
    seen = key_mask.cumsum(1, dtype=torch.int32)
    sees = seen > (0 if window is None else pad(seen[:, :-window], (window, 0)))
    parts = sees.to(dtype), (~key_mask).to(dtype) * max(HIDDEN / scale, -1e38)
    return *(pad(x[..., None, None], (0, _CHANNELS - 1)) for x in parts), ~sees[:, None, :, None]


def _mask(
    sizes: tuple[int, ...], causal: bool, window: int | None, key_mask: Tensor | None, cu_seqlens: Tensor | None,
    bias: Tensor | None, dtype: torch.dtype, device: torch.device,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """In one of the layouts that the kernel takes: `[B, 1, 1, Tk]`, `[B, 1, Tq, Tk]` and `[B, H, Tq, Tk]`."""
    batch, q_len, _, k_len = sizes
    rows_differ = causal or window is not None or cu_seqlens is not None
    key_mask = None if key_mask is None else key_mask.reshape(batch, k_len)
    visible = visible_keys(q_len if rows_differ else 1, k_len, causal, window, key_mask, None, device)
    if cu_seqlens is not None:
        tokens = torch.arange(batch * k_len, device=device, dtype=cu_seqlens.dtype)
        sequence = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True).view(batch, 1, k_len, 1)
        visible = visible & (sequence == sequence.mT)
    mask, blind = _finite_mask(visible, bias, dtype)
    _, heads, rows, _ = mask.shape
    return mask.expand(batch, heads, rows if heads == 1 else q_len, k_len), blind


def _finite_mask(visible: Tensor, bias: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An additive mask whose every row peaks at 0, and which rows see no key, as bool `[..., 1]`.

    The kernel does not define a wholly masked row, so such a row is left open and its output is to be zeroed.
    """
    if bias is None:
        blind = ~visible.any(dim=-1, keepdim=True)
        mask = visible.new_full(visible.shape, HIDDEN, dtype=dtype).masked_fill(visible | blind, 0.0)
    else:
        visible = visible & ~(bias <= torch.finfo(bias.dtype).min)
        blind = ~visible.any(dim=-1, keepdim=True)
        scores = torch.where(visible, bias.detach().float(), -math.inf).masked_fill(blind, 0.0)
        # Softmax ignores the shift, which keeps hidden keys below visible ones however low their bias is.
        mask = (scores - scores.amax(dim=-1, keepdim=True)).clamp_min(HIDDEN).to(dtype)
    return mask, blind
