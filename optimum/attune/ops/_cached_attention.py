"""One new token for each row: its rotary embedding, its entry into a cache with fixed slots, and its attention."""

from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Operation, RotaryStyle
from ._attention import attention
from ._rotary import rotary


def cached_attention_backend(
    request: str | None, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, cos: Tensor | None, style: RotaryStyle
) -> Any:
    """The backend whose `cached_attention` takes these, or None. `request` is the backend that was asked for."""
    is_alike = q.dtype is k.dtype is v.dtype is keys.dtype and q.shape[3] == k.shape[3] == v.shape[3]
    if not is_alike or (cos is not None and cos.dtype is not q.dtype and not style.keeps_dtype):
        return None
    name = registry.name_if_any(("cached_attention", q.device, q.dtype, q.shape[3], q.shape[3]), (), request)
    return None if name is None else registry.named(name)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, cos: Tensor | None,
    sin: Tensor | None, *, scale: float, softcap: float | None, style: RotaryStyle,
) -> Tensor:  # fmt: skip
    """From `q` [B, H, 1, D], and `k` and `v` [B, Hkv, 1, D], to [B, 1, H, D].

    `keys` and `values` [B, Hkv, slots, D] are written. Row b has seen `lengths[b]` tokens, token t in slot t % slots.
    """
    if cos is not None and sin is not None:
        q, k = rotary(q, k, cos, sin, style=style, backend="reference")
    rows, slots = torch.arange(len(q), device=q.device), torch.arange(keys.shape[2], device=q.device)
    keys[rows, :, lengths % len(slots)], values[rows, :, lengths % len(slots)] = k[:, :, 0], v[:, :, 0]
    heads = (it.transpose(1, 2) for it in (q, keys, values))
    return attention(*heads, scale=scale, softcap=softcap, key_mask=slots <= lengths[:, None], backend="reference")


registry.declare(Operation("cached_attention", _reference))
