"""Runs tiles through torch's fused CPU kernel, which needs no compiler and keeps its scores in cache."""

import functools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..._compat import flash_attention_for_cpu, flash_attention_for_cpu_backward, is_avx512_bf16_supported
from ..portable.attention import blank_lse
from ..portable.tiles import (
    Tile,
    Visibility,
    additive,
    band_mask,
    broadcast_part,
    compute_dtype,
    lowest_as_minus_inf,
    reach,
    size,
)
from .plan import TILE_OVERHEAD, VECTOR

# The kernel skips causal work only in blocks of this many keys, so on shorter sequences it skips none.
_KEY_BLOCK = 512
# Rows per strip, by the most keys that a row reaches. Short strips waste less at an edge; tall ones run faster.
_STRIP_ROWS = ((768, 64), (4096, 256), (math.inf, 1024))


def can_express(
    q: Tensor, v: Tensor, scale: float, softcap: float | None, sinks: Tensor | None, dropout: float
) -> bool:
    # The kernel scales after masking, so a scale that is not positive turns -inf into NaN.
    return softcap is None and sinks is None and not dropout and scale > 1e-30 and q.shape[3] == v.shape[3]


@functools.cache
def backward_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for it, backward in half precision is many times slower than in float32."""
    if dtype == torch.bfloat16 and is_avx512_bf16_supported():
        return dtype
    return compute_dtype(dtype)


def strips_pay(sequences: int, length: int, head_dim: int) -> bool:
    """Whether causal attention is faster in masked strips than in one call. `sequences` counts each head."""
    work = sequences * length * length * head_dim
    return 160 < length < 2 * _KEY_BLOCK and work > 16 * TILE_OVERHEAD * torch.get_num_threads()


def in_one_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float,
    key_mask: Tensor | None,
    window: int | None,
    bias: Tensor | None,
) -> Tensor:
    """Attention with torch's own autograd, and no look at the masks' values."""
    mask, dtype = None, compute_dtype(q.dtype)
    if window is not None or (causal and q.shape[1] != k.shape[1]):
        lengths = q.shape[1], k.shape[1]
        mask, causal = band_mask(*lengths, *reach(*lengths, causal, window), dtype, q.device)[None, None], False
    if bias is not None:
        mask = _as_mask(bias, dtype) if mask is None else _as_mask(bias, dtype) + mask
    if key_mask is not None:
        visible = key_mask.contiguous().view(q.shape[0], 1, 1, -1)
        mask = additive(visible, dtype) if mask is None else torch.where(visible, mask, -math.inf)
    return _attend(_as_matrices(q), _as_matrices(k), _as_matrices(v), causal, scale, mask)[0].contiguous()


def forward(visibility: Visibility, regions: list[Tile]) -> tuple[Tensor, Tensor]:
    """`lse` is 0, not +inf, for a row of a tile that sees nothing. Only the kernel's own backward reads it."""
    problem = visibility.problem
    q, k, v = _as_matrices(problem.q), _as_matrices(problem.k), _as_matrices(problem.v)
    out, lse = _unwritten_rows(q, regions), blank_lse(problem)
    for tile, causal, mask in _calls(visibility, regions):
        rows, keys = (tile.batch, tile.rows), (tile.batch, tile.keys)
        part, part_lse = _attend(q[rows], k[keys], v[keys], causal, problem.scale, mask)
        lse[tile.batch, :, tile.rows] = part_lse.reshape(size(tile.batch), -1, size(tile.rows))
        if part.shape == out.shape:
            return part.contiguous(), lse
        out[rows] = part
    return out, lse


def backward(
    visibility: Visibility, regions: list[Tile], out: Tensor, lse: Tensor, d_out: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    problem = visibility.problem
    dtype, inputs = problem.q.dtype, (problem.q, problem.k, problem.v)
    d_out, q, k, v, out = (_as_matrices(x.to(backward_dtype(dtype))).transpose(1, 2) for x in (d_out, *inputs, out))

    def blanks() -> list[Tensor]:
        return [
            _unwritten_rows(problem.q, regions),
            *(x.new_zeros(x.shape, dtype=visibility.dtype) for x in inputs[1:]),
        ]

    totals: list[Tensor] = []
    for tile, causal, mask in _calls(visibility, regions):
        rows, keys = (tile.batch, slice(None), tile.rows), (tile.batch, slice(None), tile.keys)
        operands = d_out[rows], q[rows], k[keys], v[keys], out[rows], lse[rows]
        found = flash_attention_for_cpu_backward(*operands, 0.0, causal, attn_mask=mask, scale=problem.scale)
        parts = [x.transpose(1, 2) for x in found]
        if parts[0].shape == problem.q.shape and parts[1].shape == problem.k.shape:
            totals = [x.contiguous() for x in parts]
        else:
            totals = totals or blanks()
            totals[0][tile.batch, tile.rows] = parts[0]
            totals[1][tile.batch, tile.keys].add_(parts[1])
            totals[2][tile.batch, tile.keys].add_(parts[2])
    d_q, d_k, d_v = (x.to(dtype) for x in totals or blanks())
    return d_q, d_k, d_v


def _unwritten_rows(q: Tensor, regions: list[Tile]) -> Tensor:
    """A tensor like `q`, cleared unless the regions will fill it."""
    covered = sum(size(region.batch) * size(region.rows) for region in regions)
    return q.new_empty(q.shape) if covered == q.shape[0] * q.shape[1] else q.new_zeros(q.shape)


def _as_matrices(x: Tensor) -> Tensor:
    """The kernel reads each head as a row-major matrix, and does not check that it is one."""
    strides = x.stride()
    return x if strides[3] == 1 and strides[1] >= x.shape[3] else x.clone(memory_format=torch.contiguous_format)


def _as_mask(bias: Tensor, dtype: torch.dtype) -> Tensor:
    return lowest_as_minus_inf(bias).to(dtype).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`out` [B, Tq, H, D], and an `lse` that reshapes to [B, H, Tq]."""
    batch, q_len, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if q_len == 1 and heads != kv_heads and not causal and 2 * batch * kv_heads >= torch.get_num_threads():
        # The heads that share keys become the rows of one matrix, so that the cache is read once.
        if mask is not None and mask.shape[1] != 1:
            mask = mask.reshape(mask.shape[0], kv_heads, -1, mask.shape[3])
        out, lse = flash_attention_for_cpu(q.reshape(batch, kv_heads, -1, head_dim), k, v, attn_mask=mask, scale=scale)
        return out.reshape(batch, 1, heads, head_dim), lse
    out, lse = flash_attention_for_cpu(q.transpose(1, 2), k, v, 0.0, causal, attn_mask=mask, scale=scale)
    return out.transpose(1, 2), lse


def _calls(visibility: Visibility, regions: Iterable[Tile]) -> Iterator[tuple[Tile, bool, Tensor | None]]:
    """Each call's tile, its causal flag, and the additive mask for whatever that flag does not hide."""
    problem = visibility.problem
    for region in regions:
        for tile in _strips(visibility, region):
            masks = [visibility.holes(tile)] if tile.masked else []
            if problem.bias is not None:
                bias = broadcast_part(problem.bias, tile.batch, slice(None), tile.rows, tile.keys)
                masks.append(_as_mask(bias, visibility.dtype))
            causal = _is_triangle(visibility, tile)
            if not causal and visibility.edges(tile):
                masks.append(visibility.band(tile.rows, tile.keys)[None, None])
            yield _in_whole_vectors(visibility, tile, causal, functools.reduce(torch.add, masks) if masks else None)


def _in_whole_vectors(
    visibility: Visibility, tile: Tile, causal: bool, mask: Tensor | None
) -> tuple[Tile, bool, Tensor | None]:
    """The same call with neighbouring keys added, and hidden, where there are enough to fill the last vector."""
    keys, width = tile.keys, size(tile.keys)
    after = min(-width % VECTOR, visibility.problem.k.shape[1] - keys.stop)
    before = -width % VECTOR - after
    if before + after == 0 or before > (0 if causal else keys.start) or size(tile.rows) < VECTOR:
        return tile, causal, mask
    if mask is not None or not causal or size(tile.rows) > width:
        mask = visibility.problem.q.new_zeros(1, 1, 1, 1, dtype=visibility.dtype) if mask is None else mask
        mask = torch.constant_pad_nd(mask.expand(-1, -1, -1, width), (before, after), -math.inf).contiguous()
    return tile._replace(keys=slice(keys.start - before, keys.stop + after)), causal, mask


def _is_triangle(visibility: Visibility, tile: Tile) -> bool:
    """Whether the kernel's causal flag, which aligns the first row with the first key, describes the tile."""
    reaches_first_key = tile.rows.stop - 1 + visibility.first <= tile.keys.start
    return reaches_first_key and tile.rows.start + visibility.last == tile.keys.start


def _strips(visibility: Visibility, region: Tile) -> Iterable[Tile]:
    """Cut a region where that skips work, or keeps a mask with a row per query from growing quadratically."""
    problem = visibility.problem
    bias, keys = problem.bias, size(region.keys)
    mask_has_rows = (bias is not None and bias.shape[2] > 1) or (region.masked and problem.cu_seqlens is not None)
    reached = min(keys, visibility.last - visibility.first + 1)
    height = next(rows for most, rows in _STRIP_ROWS if reached <= most)
    if not visibility.edges(region):
        return visibility.strips(region, _STRIP_ROWS[-1][1]) if mask_has_rows else [region]
    if not _is_triangle(visibility, region) or (mask_has_rows and size(region.rows) > _STRIP_ROWS[-1][1]):
        return visibility.strips(region, height)
    if not strips_pay(size(region.batch) * problem.q.shape[2], keys, problem.q.shape[3]):
        return [region]
    # Rows past the last key, which are right padding, see every key and need no cutting.
    corner = region.rows.start + keys
    tiles = list(
        visibility.strips(region._replace(rows=slice(region.rows.start, min(corner, region.rows.stop))), height)
    )
    return [*tiles, region._replace(rows=slice(corner, region.rows.stop))] if corner < region.rows.stop else tiles
