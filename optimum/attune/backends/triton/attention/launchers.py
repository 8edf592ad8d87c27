"""Host code for the attention kernels: lay out the operands, size the grids, launch.

It runs on every call and small calls wait for it, so it reads each shape once and builds only tuples.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...base import SHORT_QUERY
from ...kernels.attention import AttentionProblem, row_shift_gradient
from ..launching import tf32_allowed
from ..layers.results import dense_like
from .plans import Plan, Step, plan_for
from .spec import Spec

MAX_SPLITS = 64
MIN_KEYS_PER_SPLIT = 256
MIN_KEYS_TO_SPLIT = 2048  # Below this, launching the merge takes longer than splitting saves.
MAX_TOKEN_STRIDE = 2**23 - 1  # Offsets within a tile of up to 256 rows are 32-bit.

Strided = tuple[Any, int, int, int]  # a tensor or None, and its three leading strides
_ABSENT: Strided = (None, 0, 0, 0)


def _loadable(x: Tensor, align: int) -> Strided:
    """`x` is [B, T, H, D]. Only a layout that wide loads cannot read is copied."""
    stride_b, stride_t, stride_h, stride_d = x.stride()
    misaligned = (stride_b | stride_t | stride_h) % align or x.data_ptr() % 16
    if misaligned or not (stride_d == 1 and stride_b and stride_h and 0 < stride_t <= MAX_TOKEN_STRIDE):
        x = x.new_empty(x.shape).copy_(x)
        stride_b, stride_t, stride_h, _ = x.stride()
    return x, stride_b, stride_t, stride_h


def _as_allocated(x: Tensor) -> Tensor:
    """Saved-tensor hooks may hand a forward result back in another layout."""
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.new_empty(x.shape).copy_(x)


def _broadcast(x: Tensor | None) -> Strided:
    """A bias or its gradient, with stride 0 along the axes that it is broadcast on."""
    if x is None:
        return _ABSENT
    if x.shape[3] > 1 and x.stride(3) > 1:
        x = x.contiguous()
    stride_b, stride_h, stride_q = (x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(3))
    return x, stride_b, stride_h, stride_q


def _descriptors(spec: Spec, rows: int, keylike: Tensor, valuelike: Tensor) -> tuple[Any, ...]:
    """Copy-engine descriptors over [B, H, T, D], for the two tensors that stream through a kernel's loop."""
    if not spec.tma:
        return None, None
    descriptors = []
    for x, width in ((keylike, spec.block_d), (valuelike, spec.block_dv)):
        batch, tokens, heads, dim = x.shape
        stride_b, stride_t, stride_h, _ = x.stride()
        shape, strides = [batch, heads, tokens, dim], [stride_b, stride_h, stride_t, 1]
        descriptors.append(TensorDescriptor(x, shape, strides, [1, 1, rows, width]))
    return tuple(descriptors)


class _Call:
    """A problem in the form that the kernels take."""

    plan: Plan

    def __init__(self, problem: AttentionProblem) -> None:
        q, k, v, sinks, bias, key_mask, cu_seqlens, seed, causal, scale, window, softcap, dropout = problem
        self.batch, self.q_len, self.heads, head_dim = q.shape
        _, self.k_len, self.kv_heads, value_dim = v.shape
        dtype = q.dtype
        self.plan = plan_for((
            q.device, dtype, head_dim, value_dim, self.heads // self.kv_heads,
            dtype == torch.float32 and tf32_allowed(),
            causal, window is not None, key_mask is not None, softcap is not None, seed is not None,
            None if cu_seqlens is None else cu_seqlens.dtype,
            None if sinks is None else sinks.dtype,
            None if bias is None else bias.dtype,
            bias is not None and bias.shape[2] > 1,
            bias is not None and bias.shape[3] > 1 and bias.stride(3) != 0,
        ))  # fmt: skip
        align = self.plan.forward.spec.align
        q_parts, k_parts, v_parts = _loadable(q, align), _loadable(k, align), _loadable(v, align)
        self.q, self.k, self.v = q_parts[0], k_parts[0], v_parts[0]
        self.sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1
        reach = 0 if window is None else window - 1
        self.leading_arguments = (
            *q_parts, *k_parts, *v_parts, *_broadcast(bias),
            None if key_mask is None else key_mask.contiguous(),
            None if cu_seqlens is None else cu_seqlens.contiguous(),
            seed, self.batch, self.heads, self.q_len, self.k_len, self.sequences,
            reach, 0 if causal else reach, scale, softcap or 0.0, dropout,
        )  # fmt: skip
        # Interleave as many key/value heads as fit in a third of L2.
        head_bytes = self.k_len // (self.sequences or 1) * (head_dim + value_dim) * dtype.itemsize
        self.kv_section = max(1, min(self.batch * self.kv_heads, self.plan.card.l2_bytes // (3 * head_bytes + 1)))

    def blocks(self, rows: int, block: int) -> int:
        """Blocks per lane. Each packed sequence may end in a partial one."""
        return rows // block + self.sequences if self.sequences else -(-rows // block)


def _forward_launch(call: _Call, problem: AttentionProblem) -> tuple[Step, int, int, int, int]:
    """The kernel, its programs, the splits of the keys, the blocks of a lane, and the lanes that interleave."""
    plan, batch, q_len = call.plan, call.batch, call.q_len
    if q_len > SHORT_QUERY or call.sequences:
        spec = plan.forward.spec
        blocks = call.blocks(q_len, spec.block_m)
        return plan.forward, batch * call.heads * blocks, 1, blocks, call.kv_section * spec.group
    spec = plan.decode.spec
    blocks = call.blocks(q_len * spec.group, spec.block_m)
    programs = batch * call.kv_heads * blocks
    keys_seen = min(call.k_len, problem.window or call.k_len)
    wanted = plan.card.multiprocessors // programs if keys_seen >= MIN_KEYS_TO_SPLIT else 1
    return (
        plan.decode,
        programs,
        max(1, min(wanted, keys_seen // MIN_KEYS_PER_SPLIT, MAX_SPLITS)),
        blocks,
        call.kv_section,
    )


def forward(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    call = _Call(problem)
    (spec, launch), programs, splits, blocks, section = _forward_launch(call, problem)
    batch, q_len, heads = call.batch, call.q_len, call.heads
    out = call.q.new_empty(batch, q_len, heads, spec.value_dim)
    lse = call.q.new_empty(batch, heads, q_len, dtype=torch.float32)
    partials = lse if spec.decode else None  # Unsplit, it is not written; a pointer keeps it the same compiled kernel.
    if splits > 1:
        partials = lse.new_empty((batch * heads * q_len, splits, spec.value_dim + 1 + spec.bias))
    launch(
        programs, splits, *call.leading_arguments, *_ABSENT, *_descriptors(spec, spec.block_n, call.k, call.v),
        None if problem.sinks is None else problem.sinks.contiguous(),
        out, lse, partials, None, None, blocks, section, splits, spec,
    )  # fmt: skip
    if splits > 1:
        call.plan.merge_splits(
            batch * heads * q_len, 1, partials, out, lse, heads, q_len, splits,
            spec.value_dim, spec.block_dv, MAX_SPLITS, spec.bias,
        )  # fmt: skip
    return out, lse


def repeat_of(problem: AttentionProblem) -> Callable[[Tensor, Tensor, Tensor], Tensor | None] | None:
    """For a decoding call with no tensor but q, k and v, which has just run: the same on others of their layout."""
    call = _Call(problem)
    (spec, launch), programs, splits, blocks, section = _forward_launch(call, problem)
    if spec.tma or not spec.decode or any(map(operator.is_not, (call.q, call.k, call.v), problem[:3])):
        return None
    rows, merge, leading = call.batch * call.heads * call.q_len, call.plan.merge_splits, call.leading_arguments
    q_strides, k_strides, middle = leading[1:4], leading[5:8], (*leading[9:], *_ABSENT, None, None, None)
    last = None, None, blocks, section, splits, spec
    merging = call.heads, call.q_len, splits, spec.value_dim, spec.block_dv, MAX_SPLITS, spec.bias
    lse_bytes = -(-rows // 4) * 16
    # Room is made in the likeness of these, which is the quickest way. Expanded, they take none themselves.
    like_out = call.q.new_empty(1).expand(call.batch, call.q_len, call.heads, spec.value_dim)
    like_scratch = call.q.new_empty(1, dtype=torch.uint8).expand(lse_bytes + 4 * rows * splits * (spec.value_dim + 1))

    def repeat(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
        if (at_q | at_k | at_v) % 16:
            return None
        out, scratch = torch.empty_like(like_out), torch.empty_like(like_scratch)
        at_out, at_lse = out.data_ptr(), scratch.data_ptr()
        at_partials = at_lse + lse_bytes
        launch(programs, splits, at_q, *q_strides, at_k, *k_strides, at_v, *middle, at_out, at_lse, at_partials, *last)
        if splits > 1:
            merge(rows, 1, at_partials, at_out, at_lse, *merging)
        return out

    return repeat


def backward(
    problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    call = _Call(problem)
    spec, launch = call.plan.d_q
    d_out_parts = _loadable(d_out, spec.align)
    lanes, blocks = call.batch * call.heads, call.blocks(call.q_len, spec.block_m)
    d_q = dense_like(call.q)
    row_stats = lse.new_empty(lanes, spec.row_stats * blocks * spec.block_m)
    launch(
        lanes * blocks, 1, *call.leading_arguments, *d_out_parts, *_descriptors(spec, spec.block_n, call.k, call.v),
        problem.sinks.contiguous() if spec.bias and problem.sinks is not None else None,
        _as_allocated(out), _as_allocated(lse), None, d_q, row_stats,
        blocks, call.kv_section * spec.group, 1, spec,
    )  # fmt: skip

    bias = problem.bias if needs_d_bias else None
    d_bias = None if bias is None else lse.new_zeros(bias.shape)
    varies_by_key = bias is not None and bias.shape[3] > 1
    d_k, d_v = _key_gradients(call, d_out_parts, row_stats, blocks, d_bias if varies_by_key else None)
    if bias is None or d_bias is None:
        return d_q, d_k, d_v, None
    if not varies_by_key and problem.sinks is not None:  # Without a sink, softmax ignores a shift of a whole row.
        d_bias += row_shift_gradient(problem.sinks, out, lse, d_out)[..., None].sum_to_size(bias.shape)
    return d_q, d_k, d_v, d_bias.to(bias.dtype)


def _key_gradients(
    call: _Call, d_out_parts: Strided, row_stats: Tensor, stat_blocks: int, d_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    spec, launch = call.plan.d_kv if d_bias is None else call.plan.d_kv_and_bias
    d_k, d_v = dense_like(call.k), dense_like(call.v)
    lanes, blocks = call.batch * call.kv_heads, call.blocks(call.k_len, spec.block_n)
    section = lanes_per_launch = lanes
    if d_bias is not None and torch.are_deterministic_algorithms_enabled():
        # Lanes that add to the same part of a broadcast bias take turns, in launches of their own.
        section = 1
        if d_bias.shape[1] == 1 and call.kv_heads > 1:
            lanes_per_launch = 1
        elif d_bias.shape[0] == 1:
            lanes_per_launch = call.kv_heads
    arguments = (
        *call.leading_arguments, *d_out_parts, *_descriptors(spec, spec.block_m, call.q, d_out_parts[0]),
        TensorDescriptor.from_tensor(row_stats, [1, spec.row_stats * spec.block_m]) if spec.tma else None,
        row_stats, stat_blocks, d_k, d_v, *_broadcast(d_bias), blocks, section,
    )  # fmt: skip
    for lane in range(0, lanes, lanes_per_launch):
        launch(lanes_per_launch * blocks, 1, *arguments, lane * blocks, spec)
    return d_k, d_v
