"""Attention with nothing to skip, on heads-first tensors. A small call is bound by the number of torch calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from . import fused
from .plan import KEY_LOAD, SMALL_WORK


def planned(
    query: Tensor, key: Tensor, causal: bool, scale: float, key_mask: Tensor | None, trains: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """None where the backend's own way is better."""
    batch, heads, q_len, dim = query.shape
    _, kv_heads, k_len, _ = key.shape
    if trains and fused.backward_dtype(query.dtype) != query.dtype:
        return None
    if q_len > 1:
        if key_mask is not None or (causal and fused.strips_pay(batch * heads, q_len, dim)):
            return None
        return functools.partial(_whole, causal, scale, heads != kv_heads)
    mask = None
    if key_mask is not None:
        if batch * (heads + kv_heads * KEY_LOAD) * k_len * dim >= SMALL_WORK:
            return None
        mask = key_mask.view(batch, 1, 1, k_len)
    # The heads that share keys become the rows of one matrix, so that the cache is read once.
    stacks = heads != kv_heads and 2 * batch * kv_heads >= torch.get_num_threads()
    grouped = heads != kv_heads and not stacks

    def step(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if stacks:
            query = query.reshape(batch, kv_heads, -1, dim)
        out = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)
        return out.contiguous().view(batch, 1, heads, dim)

    return step


def _whole(causal: bool, scale: float, grouped: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    out = scaled_dot_product_attention(query, key, value, None, 0.0, causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2).contiguous()
