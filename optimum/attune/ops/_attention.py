"""Softmax attention."""

import functools
import itertools
import math
import numbers
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..backends import devices, registry
from ..backends.base import SHORT_QUERY, Operation, SharedMask
from ..backends.kernels.masks import visible_keys
from ._checks import FLOAT_DTYPES, MAX_LENGTH, autocast_is_on, check_tensor, finite_float, is_transformed, is_unobserved
from ._packing import checked_cu_seqlens

ROUND_LENGTH = 128
LARGE = 2**24
_MOST_REPEATS = 16


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    backend: str | None = None,
    shared: SharedMask | None = None,
) -> Tensor:
    """Softmax attention, differentiable in `q`, `k`, `v`, `sinks` and `bias`.

    A query that sees no key gives zeros and zero gradients. Under autocast, q, k and v are cast to its dtype.

    Args:
        q: Queries `[B, Tq, H, D]`, with any strides.
        k: Keys `[B, Tk, Hkv, D]`, where `Hkv` divides `H`.
        v: Values `[B, Tk, Hkv, Dv]`.
        causal: Hide later keys. The last query is aligned with the last key.
        scale: A Python float that multiplies the scores; `D ** -0.5` by default.
        key_mask: Bool `[B, Tk]`, True for real tokens. Holes are allowed.
        cu_seqlens: Integer `[N + 1]` boundaries of sequences packed along T. Needs `B == 1` and `Tq == Tk`.
        window: A query sees only keys less than this many positions away.
        softcap: Scaled scores become `softcap * tanh(scores / softcap)`, before the bias.
        sinks: `[H]` scores of one more key per head, whose value is zero.
        bias: Added to the scores, broadcastable to `[B, H, Tq, Tk]`. `-inf` or its dtype's lowest value hides a key.
        dropout: The probability of dropping each attention weight.
        backend: A backend's name; it runs or raises. By default `use_backend`, `ATTUNE_BACKEND` or the fastest.
        shared: For patched models, whose layers share one mask. A backend that needs it in full then builds it once.

    Returns:
        `[B, Tq, H, Dv]`, in the dtype of `q`.
    """
    is_plain = key_mask is None and cu_seqlens is None and window is None and softcap is None and sinks is None
    if is_plain and bias is None and (call := _decoding_call(q, k, v, causal, scale, dropout, backend)) is not None:
        if (repeat := registry.repeats.get(call)) is not None and (out := repeat(q, k, v)) is not None:
            return out
    else:
        call = None
    check_tensor("q", q, FLOAT_DTYPES)
    device = q.device
    check_tensor("k", k, FLOAT_DTYPES, device)
    check_tensor("v", v, FLOAT_DTYPES, device)
    if autocast_is_on(device_type := device.type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = (x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v))
        with torch.autocast(device_type, enabled=False):
            return _attention(
                q, k, v, causal, scale, key_mask, cu_seqlens, window, softcap, sinks, bias, dropout, backend, shared
            )
    return _attention(
        q, k, v, causal, scale, key_mask, cu_seqlens, window, softcap, sinks, bias, dropout, backend, shared, call
    )


def _decoding_call(q: Any, k: Any, v: Any, causal: object, scale: object, dropout: object, backend: Any) -> object:
    """All that checks and choices see of a call on one query. The next layer's is the same, and skips them."""
    if (
        torch.compiler.is_compiling()
        or not (type(q) is type(k) is type(v) is Tensor and q.is_cuda)
        or type(dropout) is not float
        or dropout
    ):
        return None
    if q.requires_grad or k.requires_grad or v.requires_grad or not is_unobserved():
        return None
    try:
        shape = q.shape
        layout = shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype
    except RuntimeError:  # A nested or sparse tensor, which the checks will name.
        return None
    if shape[1:2] != (1,) or type(causal) is not bool or not (scale is None or type(scale) is float):
        return None
    return layout, q.get_device(), k.get_device(), v.get_device(), scale, registry.requested_name(backend)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    backend: str | None,
    shared: SharedMask | None,
    repeated: object = None,
) -> Tensor:
    batch, q_len, k_len, heads, kv_heads, head_dim, value_dim = _checked_sizes(q, k, v)
    device = q.device

    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    scale = head_dim**-0.5 if scale is None else finite_float("scale", scale)
    dropout = finite_float("dropout", dropout)
    if not 0.0 <= dropout <= 1.0:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
    if softcap is not None and not 1e-6 <= (softcap := finite_float("softcap", softcap)) <= 1e30:
        raise ValueError(f"softcap must be positive, from 1e-6 to 1e30, got {softcap}")
    if window is not None:
        window = _checked_window(window, q_len, k_len)
    if key_mask is not None:
        check_tensor("key_mask", key_mask, (torch.bool,), device)
        if key_mask.shape != (batch, k_len):
            raise ValueError(f"key_mask must have shape [B, Tk] = {[batch, k_len]}, got {list(key_mask.shape)}")
    if cu_seqlens is not None:
        if q_len != k_len:
            raise ValueError(f"cu_seqlens needs as many queries as keys, got {q_len} and {k_len}")
        cu_seqlens = checked_cu_seqlens(cu_seqlens, batch, q_len, device)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOAT_DTYPES, device)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape [H] = {[heads]}, got {list(sinks.shape)}")
    if bias is not None:
        bias = _checked_bias(bias, (batch, heads, q_len, k_len), device)
    if q_len == 1:
        causal = False  # The last query sees every key.

    trains = torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    q_size, k_size = q.numel(), k.numel()
    features = (
        "causal" if causal else "",
        "" if key_mask is None else "key_mask",
        "" if cu_seqlens is None else "cu_seqlens",
        "" if window is None else "window",
        "" if softcap is None else "softcap",
        "" if sinks is None else "sinks",
        "" if bias is None else "bias",
        "bias_gradient" if trains and bias is not None and bias.requires_grad else "",
        "dropout" if dropout > 0.0 else "",
        "grouped_heads" if kv_heads != heads else "",
        "unequal_lengths" if q_len != k_len else "",
        "short_query" if q_len <= SHORT_QUERY else "",
        # These two only steer speed, so they are off for sizes that torch.compile varies, rather than split its graph.
        "round_length" if statically_known_true((q_len % ROUND_LENGTH == 0) & (k_len % ROUND_LENGTH == 0)) else "",
        "large" if statically_known_true((q_size >= LARGE) | (k_size >= LARGE)) else "",
        "huge" if batch > 65_535 or heads > 65_535 or q_size >= 2**31 or k_size >= 2**31 else "",
        "backward" if trains else "",
        "transformed" if is_transformed() else "",
        "deterministic" if torch.are_deterministic_algorithms_enabled() else "",
    )
    chosen = registry.select(("attention", device, q.dtype, head_dim, value_dim), features, backend)
    if batch == 0 or q_len == 0 or k_len == 0:
        chosen = registry.REFERENCE  # Nothing to compute, but the zeros must stay in the autograd graph.
    out = chosen.attention(  # type: ignore[attr-defined]
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        key_mask=key_mask,
        cu_seqlens=cu_seqlens,
        window=window,
        softcap=softcap,
        sinks=sinks,
        bias=bias,
        dropout=dropout,
        **({"shared": shared} if chosen.shares_masks else {}),
    )
    if repeated is not None and hasattr(chosen, "repeat_of_attention"):
        if len(registry.repeats) >= _MOST_REPEATS:
            registry.repeats.clear()
        registry.repeats[repeated] = chosen.repeat_of_attention(q, k, v, scale)
    return out


def _checked_sizes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    """Return (B, Tq, Tk, H, Hkv, D, Dv)."""
    batch, q_len, heads, head_dim = _checked_shape("q", q, q.dtype)
    k_batch, k_len, kv_heads, k_dim = _checked_shape("k", k, q.dtype)
    v_batch, v_len, v_heads, value_dim = _checked_shape("v", v, q.dtype)
    if k_batch != batch or k_dim != head_dim:
        raise ValueError(f"k must have the batch and head size of q {list(q.shape)}, got {list(k.shape)}")
    if v_batch != batch or v_len != k_len or v_heads != kv_heads:
        raise ValueError(f"v must have the batch, length and heads of k {list(k.shape)}, got {list(v.shape)}")
    if heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, which does not divide the {heads} of q; the layout is [B, T, H, D]")
    # Head sizes choose the kernel, so torch.compile must not treat them as symbols.
    return batch, q_len, k_len, heads, kv_heads, operator.index(head_dim), operator.index(value_dim)


def _checked_shape(name: str, x: Tensor, dtype: torch.dtype) -> torch.Size:
    shape = x.shape
    if len(shape) != 4 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{name} must have shape [B, T, H, D] with H and D at least 1, got {list(shape)}")
    if shape[1] > MAX_LENGTH:
        raise ValueError(f"{name} has {shape[1]} tokens; the limit is {MAX_LENGTH}")
    if x.dtype != dtype:
        raise TypeError(f"{name} must have the dtype of q, {dtype}, got {x.dtype}")
    return shape


def _checked_window(window: int, q_len: int, k_len: int) -> int | None:
    if isinstance(window, bool) or not isinstance(window, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"window must be an int, got {type(window).__name__}")
    if window < 1:
        raise ValueError(f"window must be at least 1, got {window}")
    return None if window >= q_len and window >= k_len else operator.index(window)


def _checked_bias(bias: Tensor, scores_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the bias with four axes, each of its full size or 1."""
    check_tensor("bias", bias, FLOAT_DTYPES, device)
    shape = (1,) * (4 - bias.ndim) + tuple(bias.shape)
    if len(shape) != 4 or any(size != full and size != 1 for size, full in zip(shape, scores_shape, strict=True)):
        raise ValueError(f"bias must broadcast to [B, H, Tq, Tk] = {list(scores_shape)}, got {list(bias.shape)}")
    return bias if bias.ndim == 4 else bias.view(shape)


def _reference(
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
    attend = functools.partial(_attend, scale=scale, softcap=softcap, sinks=sinks, dropout=dropout)
    visible = visible_keys(q.shape[1], k.shape[1], causal, window, key_mask, None, q.device)
    if cu_seqlens is None or q.shape[1] == 0:
        return attend(q, k, v, bias, visible)
    # A weight of zero does not cancel inf or NaN, so sequences never meet in a product.
    if torch.compiler.is_compiling() or not devices.can_read(cu_seqlens):
        position = torch.arange(q.shape[1], device=q.device)
        own = ((cu_seqlens[:-1, None] <= position) & (position < cu_seqlens[1:, None]))[..., None, None]
        q, k, v = (x.where(own, 0.0) for x in (q, k, v))  # Unread, each sequence gets a row of the batch.
        out = attend(q, k, v, bias, visible & own.transpose(1, 2) & own.transpose(1, 3))
        return out.where(own, 0.0).sum(dim=0, keepdim=True)
    bias = None if bias is None else bias.expand(-1, -1, *visible.shape[2:])
    outs = [
        attend(q[:, at], k[:, at], v[:, at], None if bias is None else bias[..., at, at], visible[..., at, at])
        for at in itertools.starmap(slice, itertools.pairwise(cu_seqlens.tolist()))
    ]
    return torch.cat(outs, dim=1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, visible: Tensor, *, scale: float, softcap: float | None,
    sinks: Tensor | None, dropout: float,
) -> Tensor:  # fmt: skip
    dtype = torch.promote_types(q.dtype, torch.float32)
    group = q.shape[2] // k.shape[2]
    keys, values = (x.to(dtype).repeat_interleave(group, dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q.to(dtype), keys) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(dtype)
        visible = visible & ~(bias <= torch.finfo(bias.dtype).min)
    sees_any = visible.any(dim=-1, keepdim=True)
    # A row with nothing to see gets harmless scores here, and zeros after the softmax.
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(~sees_any, 0.0)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype).view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : k.shape[1]].masked_fill(~sees_any, 0.0)
    weights = torch.nn.functional.dropout(weights, dropout)
    return torch.einsum("bhij,bjhd->bihd", weights, values).to(q.dtype).contiguous()


registry.declare(Operation("attention", _reference))
