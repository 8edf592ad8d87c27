"""A decoded token's convolution, gates, delta rule and norm in one launch. `ops.DeltaStep` has the shapes."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import kernel, launch
from ..recurrences.gated_delta_rule.step_kernel import advance, unit
from ..recurrences.gated_delta_rule.tiles import state_at
from .gated_norm import activated


class Spec(NamedTuple):
    heads: int
    group: int
    key_dim: int
    value_dim: int
    channels: int
    size: int
    block_k: int
    block_v: int
    block_size: int
    is_silu: bool
    warps: int
    stages: int = 1


@triton.jit
def _load(p_tensor, i_at, m_inside):
    return tl.load(p_tensor + i_at, mask=m_inside, other=0.0).to(tl.float32)


@triton.jit
def _window(X, CONVOLUTION, WINDOW, i_row, i_first, DIM: tl.constexpr, BLOCK: tl.constexpr, SPEC: tl.constexpr):
    """One head's channels after the convolution, [BLOCK]; and the pointers, values and mask of their next window."""
    i_c, i_tap = i_first + tl.arange(0, BLOCK)[:, None], tl.arange(0, SPEC.block_size)[None, :]
    m_c = i_c < i_first + DIM
    p_window, m_window = WINDOW + (i_row * SPEC.channels + i_c) * SPEC.size + i_tap, m_c & (i_tap < SPEC.size)
    b_window = _load(p_window, 1, m_c & (i_tap < SPEC.size - 1))
    b_window = tl.where(i_tap == SPEC.size - 1, _load(X, i_row * SPEC.channels + i_c, m_c), b_window)
    b_sum = tl.sum(b_window * _load(CONVOLUTION, i_c * SPEC.size + i_tap, m_window), 1)
    return b_sum * tl.sigmoid(b_sum), p_window, b_window, m_window


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@kernel
def delta_step_kernel(
    p_x, p_z, p_a, p_b, p_convolution, p_log_rate, p_bias, p_norm, p_window, STATE, OUT, largest_beta: tl.float32,
    eps: tl.float32, SPEC: tl.constexpr,
):  # fmt: skip
    """A program has one key head of one row, and its value heads in turn: it alone moves their windows on."""
    i_row, i_head = (tl.program_id(0) // SPEC.heads).to(tl.int64), tl.program_id(0) % SPEC.heads
    i_q, i_k = i_head * SPEC.key_dim, (SPEC.heads + i_head) * SPEC.key_dim
    b_q, p_qs, b_qs, m_keys = _window(p_x, p_convolution, p_window, i_row, i_q, SPEC.key_dim, SPEC.block_k, SPEC)
    b_k, p_ks, b_ks, m_keys = _window(p_x, p_convolution, p_window, i_row, i_k, SPEC.key_dim, SPEC.block_k, SPEC)
    b_q, b_k = unit(b_q) * SPEC.key_dim**-0.5, unit(b_k)
    i_values = tl.arange(0, SPEC.block_v)
    m_values = i_values < SPEC.value_dim
    for i_own in range(i_head * SPEC.group, (i_head + 1) * SPEC.group):
        i_lane, i_v = i_row * (SPEC.heads * SPEC.group) + i_own, 2 * SPEC.heads * SPEC.key_dim + i_own * SPEC.value_dim
        p_state, m_state = state_at(STATE, i_lane, 0, False, SPEC)
        b_state = tl.load(p_state, mask=m_state, other=0.0)  # [block_v, block_k]
        b_z, b_norm = _load(p_z, i_lane * SPEC.value_dim + i_values, m_values), _load(p_norm, i_values, m_values)
        rate = tl.exp(tl.load(p_log_rate + i_own).to(tl.float32))
        g = -rate * _softplus(tl.load(p_a + i_lane).to(tl.float32) + tl.load(p_bias + i_own).to(tl.float32))
        beta = largest_beta * tl.sigmoid(tl.load(p_b + i_lane).to(tl.float32))
        b_v, p_vs, b_vs, m_vs = _window(p_x, p_convolution, p_window, i_row, i_v, SPEC.value_dim, SPEC.block_v, SPEC)
        b_out, b_state = advance(b_state, b_q, b_k, b_v, g, beta)
        b_out *= tl.rsqrt(tl.sum(b_out * b_out) / SPEC.value_dim + eps)
        tl.store(OUT + i_lane * SPEC.value_dim + i_values, b_out * b_norm * activated(b_z, SPEC), mask=m_values)
        tl.debug_barrier()  # A thread writes where another has read.
        tl.store(p_state, b_state, mask=m_state)
        tl.store(p_vs, b_vs, mask=m_vs)
    tl.store(p_qs, b_qs, mask=m_keys)
    tl.store(p_ks, b_ks, mask=m_keys)


@functools.cache
def _spec(value_heads: int, key_dim: int, value_dim: int, channels: int, size: int, activation: str) -> Spec:
    heads = (channels - value_heads * value_dim) // (2 * key_dim)
    blocks = triton.next_power_of_2(key_dim), triton.next_power_of_2(value_dim), triton.next_power_of_2(size)
    warps = min(16, max(4, blocks[0] * blocks[1] // 2048))
    return Spec(heads, value_heads // heads, key_dim, value_dim, channels, size, *blocks, activation == "silu", warps)


def advance_layer(*arguments: Any) -> Tensor:
    """The tensors of a `DeltaStep`, then the largest beta, the norm's eps and its activation."""
    *given, window, state, largest_beta, eps, activation = arguments
    spec, out = _spec(*state.shape[1:], *window.shape[1:], activation), given[0].new_empty(given[1].shape)
    aligned = state if state.data_ptr() % 16 == 0 else state.clone()
    tensors = (*[x.contiguous() for x in given], window, aligned, out)
    launch(delta_step_kernel, len(state) * spec.heads, spec, tensors, largest_beta, eps)
    if aligned is not state:
        state.copy_(aligned)
    torch.autograd.graph.increment_version((window, state))
    return out
