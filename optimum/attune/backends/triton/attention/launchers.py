"""Host code for the attention kernels: lay out the operands, choose tiles and grids, launch."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...attention_kernels import SHORT_QUERY, AttentionProblem
from ..launching import Card, card_of, launch
from .key_kernel import key_block_kernel
from .query_kernels import merge_splits_kernel, query_block_kernel
from .spec import Spec
from .tuning import Pass, tiling

MAX_SPLITS = 64
MIN_KEYS_PER_SPLIT = 512
DECODE_PROGRAMS_PER_MULTIPROCESSOR = 2
L2_SHARE = 0.33
# Offsets within a tile of up to 256 rows are 32-bit.
MAX_TOKEN_STRIDE = 2**23 - 1
_NO_TENSOR = (None, 0, 0, 0)


class _Plan(NamedTuple):
    spec: Spec
    options: dict[str, int]


class _Operands(NamedTuple):
    """A problem in the form that the kernels take."""

    q: Tensor
    k: Tensor
    v: Tensor
    card: Card
    kind: tuple[Any, ...]  # the arguments of `_plan` that do not depend on the pass
    arguments: tuple[Any, ...]  # the leading arguments of both tile kernels
    spare_blocks: int  # packed sequences may each end in a partial block


def _alignment(head_dim: int, value_dim: int, item_bytes: int) -> int:
    return math.gcd(head_dim, value_dim, 16 // item_bytes)


@functools.cache
def _plan(
    kernel_pass: Pass, card: Card, item_bytes: int, head_dim: int, value_dim: int, group: int, tf32: bool, *flags: bool
) -> _Plan:
    block_d, block_dv = (max(16, 1 << (dim - 1).bit_length()) for dim in (head_dim, value_dim))
    align = _alignment(head_dim, value_dim, item_bytes)
    # Three TF32 products carry float32's precision on the matrix units, as in torch's own float32 attention.
    precision = "tf32x3" if item_bytes == 4 and not tf32 else "tf32"
    spec = Spec(head_dim, value_dim, block_d, block_dv, align, group, precision, *flags, 0, 0, False, False)  # type: ignore[call-arg]
    tiles = tiling(card, kernel_pass, max(block_d, block_dv), item_bytes, spec.bias or spec.dropout or spec.softcap)
    tma = tiles.tma and align * item_bytes == 16
    spec = spec._replace(block_m=tiles.block_m, block_n=tiles.block_n, tma=tma, decode=kernel_pass == "decode", x=tiles.x)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return _Plan(spec, options if tiles.registers is None else {**options, "maxnreg": tiles.registers})


def _loadable(x: Tensor, align: int) -> tuple[Tensor, int, int, int]:
    """`x` [B, T, H, D] and its leading strides. Only a layout that wide loads cannot read is copied."""
    stride_b, stride_t, stride_h, stride_d = x.stride()
    if stride_d != 1 or (stride_b | stride_t | stride_h) % align or x.data_ptr() % 16 or not (
        stride_b and stride_h and 0 < stride_t <= MAX_TOKEN_STRIDE
    ):
        x = x.new_empty(x.shape).copy_(x)
        stride_b, stride_t, stride_h, _ = x.stride()
    return x, stride_b, stride_t, stride_h


def _broadcast(x: Tensor | None) -> tuple[Tensor | None, int, int, int]:
    """A bias or its gradient, and its leading strides: 0 along the axes that it is broadcast on."""
    if x is None:
        return _NO_TENSOR
    if x.shape[3] > 1 and x.stride(3) > 1:
        x = x.contiguous()
    stride_b, stride_h, stride_q = (x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(3))
    return x, stride_b, stride_h, stride_q


def _operands(problem: AttentionProblem) -> _Operands:
    q, k, v, sinks, bias, key_mask, cu_seqlens, seed, causal, scale, window, softcap, dropout = problem
    batch, q_len, heads, head_dim = q.shape
    _, k_len, kv_heads, value_dim = v.shape
    item_bytes = q.element_size()
    align = _alignment(head_dim, value_dim, item_bytes)
    q_parts, k_parts, v_parts = _loadable(q, align), _loadable(k, align), _loadable(v, align)
    sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    reach = 0 if window is None else window - 1
    arguments = (
        *q_parts, *k_parts, *v_parts, *_broadcast(bias),
        None if key_mask is None else key_mask.contiguous().view(torch.uint8),
        None if cu_seqlens is None else cu_seqlens.contiguous(),
        seed, batch, heads, q_len, k_len, sequences, reach, 0 if causal else reach, scale, softcap or 0.0, dropout,
    )  # fmt: skip
    card = card_of(q.device)
    kind = (
        card, item_bytes, head_dim, value_dim, heads // kv_heads,
        item_bytes == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        causal, window is not None, key_mask is not None, cu_seqlens is not None, softcap is not None, sinks is not None,
        bias is not None,
        bias is not None and bias.shape[2] > 1,
        bias is not None and bias.shape[3] > 1 and bias.stride(3) != 0,
        seed is not None,
    )  # fmt: skip
    return _Operands(q_parts[0], k_parts[0], v_parts[0], card, kind, arguments, sequences)


def _descriptors(spec: Spec, rows: int, keylike: Tensor, valuelike: Tensor) -> tuple[Any, ...]:
    """Copy-engine descriptors over [B, H, T, D], for the two tensors that stream through a kernel's loop."""
    if not spec.tma:
        return None, None
    descriptors = []
    for x, width in ((keylike, spec.block_d), (valuelike, spec.block_dv)):
        batch, tokens, heads, dim = x.shape
        stride_b, stride_t, stride_h, _ = x.stride()
        descriptors.append(
            TensorDescriptor(x, [batch, heads, tokens, dim], [stride_b, stride_h, stride_t, 1], [1, 1, rows, width])
        )
    return tuple(descriptors)


def _blocks(rows: int, block: int, spare_blocks: int) -> int:
    return rows // block + spare_blocks if spare_blocks else -(-rows // block)


def _section(operands: _Operands, streamed_tokens: int, lanes: int) -> int:
    """How many lanes to interleave: those whose streamed operands fit in a share of L2, at least one."""
    q, v = operands.q, operands.v
    lane_bytes = streamed_tokens // (operands.spare_blocks or 1) * (q.shape[3] + v.shape[3]) * q.element_size()
    return max(1, min(lanes, int(operands.card.l2_bytes * L2_SHARE) // max(lane_bytes, 1)))


def _query_grid(operands: _Operands, spec: Spec) -> tuple[int, int, int]:
    """(programs, blocks per lane, lanes per section) of the query kernel."""
    batch, q_len, heads, _ = operands.q.shape
    kv_lanes = batch * heads // spec.group
    section = _section(operands, operands.k.shape[1], kv_lanes)
    if spec.decode:
        blocks = _blocks(q_len * spec.group, spec.block_m, 0)
        return kv_lanes * blocks, blocks, section
    blocks = _blocks(q_len, spec.block_m, operands.spare_blocks)
    return batch * heads * blocks, blocks, section * spec.group


def forward(problem: AttentionProblem) -> tuple[Tensor, Tensor]:
    operands = _operands(problem)
    q, k, v = operands[:3]
    batch, q_len, heads, _ = q.shape
    device = q.device
    decode = q_len <= SHORT_QUERY and problem.cu_seqlens is None
    spec, options = _plan("decode" if decode else "forward", *operands.kind)
    programs, blocks, section = _query_grid(operands, spec)
    out = q.new_empty((batch, q_len, heads, spec.value_dim))
    lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)

    splits, partials = 1, None
    if decode:
        seen = min(k.shape[1], problem.window or k.shape[1])
        wanted = DECODE_PROGRAMS_PER_MULTIPROCESSOR * operands.card.multiprocessors // programs
        splits = max(1, min(wanted, seen // MIN_KEYS_PER_SPLIT, MAX_SPLITS))
        # Unsplit, nothing is written to `partials`; a float32 pointer keeps it the same compiled kernel.
        partials = lse.new_empty((lse.numel(), splits, spec.value_dim + 1)) if splits > 1 else lse
    sinks = None if problem.sinks is None else problem.sinks.contiguous()
    arguments = (
        *operands.arguments, *_NO_TENSOR, *_descriptors(spec, spec.block_n, k, v),
        sinks, out, lse, partials, None, None, blocks, section, splits, spec,
    )  # fmt: skip
    launch(query_block_kernel, (programs, splits), device, arguments, **options)
    if splits > 1:
        merging = (partials, out, lse, heads, q_len, splits, spec.value_dim, spec.block_dv, MAX_SPLITS)
        launch(merge_splits_kernel, (lse.numel(),), device, merging)
    return out, lse


def backward(
    problem: AttentionProblem, out: Tensor, lse: Tensor, d_out: Tensor, needs_d_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    operands = _operands(problem)
    q, k, v = operands[:3]
    spec, options = _plan("d_q", *operands.kind)
    d_out_parts = _loadable(d_out, spec.align)
    d_q = q.new_empty(q.shape)
    row_stats = lse.new_empty((2, *lse.shape))
    programs, blocks, section = _query_grid(operands, spec)
    arguments = (
        *operands.arguments, *d_out_parts, *_descriptors(spec, spec.block_n, k, v),
        None, out.contiguous(), lse.contiguous(), None, d_q, row_stats, blocks, section, 1, spec,
    )  # fmt: skip
    launch(query_block_kernel, (programs,), q.device, arguments, **options)

    bias = problem.bias
    if bias is None or not needs_d_bias:
        return d_q, *_key_gradients(operands, d_out_parts, row_stats, None), None
    if bias.shape[3] > 1:
        d_bias = lse.new_zeros(bias.shape)
        return d_q, *_key_gradients(operands, d_out_parts, row_stats, d_bias), d_bias.to(bias.dtype)
    # A bias that is the same for all of a row's keys only shifts them against the sink.
    d_rows = torch.zeros_like(lse)
    if problem.sinks is not None:
        d_rows = torch.exp(problem.sinks.float()[:, None] - lse) * row_stats[1]
    d_bias = d_rows[..., None].sum_to_size(bias.shape).to(bias.dtype)
    return d_q, *_key_gradients(operands, d_out_parts, row_stats, None), d_bias


def _key_gradients(
    operands: _Operands, d_out_parts: tuple[Tensor, int, int, int], row_stats: Tensor, d_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k, v = operands[:3]
    batch, k_len, kv_heads, _ = k.shape
    spec, options = _plan("d_kv", *operands.kind)
    d_k, d_v = k.new_empty(k.shape), v.new_empty(v.shape)
    lanes = batch * kv_heads
    blocks = _blocks(k_len, spec.block_n, operands.spare_blocks)
    section, lanes_per_launch = lanes, lanes
    if KV_SECTION: section = min(lanes, KV_SECTION)
    if d_bias is not None and torch.are_deterministic_algorithms_enabled():
        # Lanes that add to the same part of a broadcast bias take turns, one launch each.
        section = 1
        if d_bias.shape[1] == 1 and kv_heads > 1:
            lanes_per_launch = 1
        elif d_bias.shape[0] == 1:
            lanes_per_launch = kv_heads
    DQ = None
    if spec.x & 8:
        DQ = TensorDescriptor.from_tensor(q.new_empty((batch, q.shape[2], q.shape[1], q.shape[3]), dtype=torch.float32), [1, 1, spec.block_m, spec.block_d])
    if spec.x & 16:
        DQ = TensorDescriptor.from_tensor(q.new_empty((batch, q.shape[2], q.shape[3], q.shape[1]), dtype=torch.float32), [1, 1, spec.block_d, spec.block_m])
    arguments = (
        *operands.arguments, *d_out_parts, *_descriptors(spec, spec.block_m, q, d_out_parts[0]), DQ,
        row_stats, d_k, d_v, *_broadcast(d_bias), blocks, section,
    )  # fmt: skip
    for lane in range(0, lanes, lanes_per_launch):
        launch(key_block_kernel, (lanes_per_launch * blocks,), q.device, (*arguments, lane * blocks, spec), **options)
    return d_k, d_v
KV_SECTION = 0
