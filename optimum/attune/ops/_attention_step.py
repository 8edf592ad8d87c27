"""The plainest calls of `attention`, in transformers' layout: checked and chosen once, then run by every layer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat import DisableAutocast, get_deterministic_algorithms, is_any_autocast_enabled
from ..backends import registry
from ..backends.base import SHORT_QUERY, Passes
from ._attention import LARGE, ROUND_LENGTH
from ._checks import FLOAT_DTYPES, autocast_is_on, is_transformed
from ._packing import checked_cu_seqlens

# From query [B, H, Tq, D], key and value [B, Hkv, Tk, D] to a contiguous [B, Tq, H, D].
Step = Callable[[Tensor, Tensor, Tensor], Tensor]

_MOST_ROWS = 65_535


def attention_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: object,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str | None,
    window: int | None = None,
    dropout: object = 0.0,
) -> Step | None:
    """What `attention` would do with tensors like these; None if it takes `attention` itself.

    It is for one new token or for whole sequences, and not for torch.compile.
    `key_mask` must be bool `[B, Tk]` on the same device.
    """
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    causal = causal and query.shape[2] > 1
    chosen = _backend(query, key, value, causal, scale, key_mask, cu_seqlens, backend, window, dropout, trains)
    if chosen is None:
        return None
    planned = getattr(chosen, "planned_step", None)  # A backend may know a shorter way in this layout.
    is_plainest = cu_seqlens is None and not (window or dropout or _is_large(query, key) or is_any_autocast_enabled())
    step = None if planned is None or not is_plainest else planned(query, key, causal, scale, key_mask, trains)
    return step or functools.partial(_run, chosen, causal, scale, key_mask, cu_seqlens, window, dropout)  # type: ignore[arg-type]


def attention_passes(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, key_mask: Tensor | None,
    cu_seqlens: Tensor | None, backend: str | None, window: int | None,
) -> Passes | None:  # fmt: skip
    """That step in training, if its backend offers it without autograd. The passes take `[B, T, H, D]`."""
    causal = causal and query.shape[2] > 1
    chosen = _backend(query, key, value, causal, scale, key_mask, cu_seqlens, backend, window, 0.0, True)
    offered = getattr(chosen, "attention_passes", None)
    return None if offered is None else offered(causal, scale, key_mask, cu_seqlens, window)


def _is_large(query: Tensor, key: Tensor) -> bool:
    return query.numel() >= LARGE or key.numel() >= LARGE


def _backend(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: object, key_mask: Tensor | None,
    cu_seqlens: Tensor | None, backend: str | None, window: int | None, dropout: object, trains: bool,
) -> Any:  # fmt: skip
    batch, heads, q_len, dim = query.shape
    k_batch, kv_heads, k_len, k_dim = shape = key.shape
    dtype, device = query.dtype, query.device
    q_size, k_size = batch * heads * q_len * dim, batch * kv_heads * k_len * dim
    if not (
        type(scale) is float
        and type(dropout) is float
        and 0.0 <= dropout < 1.0
        and (q_len == k_len or not (window or dropout))
        and 1e-30 < scale < 1e30
        and (k_batch, k_dim, shape) == (batch, dim, value.shape)
        and k_len > 1
        and (q_len == k_len or (q_len == 1 and cu_seqlens is None))
        and 0 < k_size < 2**31
        and 0 < batch * heads <= _MOST_ROWS
        and q_size < 2**31
        and heads % kv_heads == 0
        and dtype is key.dtype is value.dtype
        and dtype in FLOAT_DTYPES
        and device == key.device == value.device
    ):
        return None
    autocasts = is_any_autocast_enabled()
    if get_deterministic_algorithms() or is_transformed():
        return None
    if autocasts and (not autocast_is_on(device.type) or dtype is not torch.get_autocast_dtype(device.type)):
        return None
    if cu_seqlens is not None:
        checked_cu_seqlens(cu_seqlens, batch, q_len, device)
    features = (
        "causal" if causal else "",
        "unequal_lengths" if q_len == 1 else "",
        "short_query" if q_len <= SHORT_QUERY else "",
        "" if q_len % ROUND_LENGTH else "round_length",
        "large" if _is_large(query, key) else "",
        "backward" if trains else "",
        "" if key_mask is None else "key_mask",
        "" if cu_seqlens is None else "cu_seqlens",
        "window" if window else "",
        "dropout" if dropout else "",
        "" if heads == kv_heads else "grouped_heads",
    )
    chosen = registry.select(("attention", device, dtype, dim, dim), features, backend)
    return None if chosen.shares_masks and q_len > 1 else chosen


def _run(
    chosen: Any, causal: bool, scale: float, key_mask: Tensor | None, cu_seqlens: Tensor | None,
    window: int | None, dropout: float, query: Tensor, key: Tensor, value: Tensor,
) -> Tensor:  # fmt: skip
    with DisableAutocast():
        return chosen.attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), causal=causal, scale=scale,
            key_mask=key_mask, cu_seqlens=cu_seqlens, window=window, softcap=None, sinks=None, bias=None,
            dropout=dropout,
        ).contiguous()  # fmt: skip
