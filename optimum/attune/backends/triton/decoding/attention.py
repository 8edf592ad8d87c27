"""One token's rotary embedding, its entry into the cache, and its attention, in one launch.

KEYS and VALUES are [B, Hkv, slots, D]. Row b has seen LENGTHS[b] tokens, and token t lies in slot t % slots.
A program has the query heads of one key head, and a share of the slots.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...base import RotaryStyle
from ..launching import INTERPRETER, card, dense, kernel, launch
from .overlap import await_inputs, overlaps

SHORTEST_SHARE = 64  # slots. A program waits longer for each further tile than merging the shares takes.
MOST_SHARES = 32


class Spec(NamedTuple):
    kv_heads: int
    group: int  # query heads for each of those
    group_block: int
    dim: int
    dim_block: int
    turned: int  # channels
    interleaved: bool
    table_width: int
    by_channel: bool  # The tables have a column for each channel, and not for each pair.
    softcap: bool
    overlaps: bool
    block: int  # slots in a tile
    warps: int
    stages: int


@triton.jit
def _turned(heads, is_head, p_cos, p_sin, table_row, SPEC: tl.constexpr):
    """`heads` [n, 1] point to their channels. The result is [n, dim_block], in their dtype."""
    channels = tl.arange(0, SPEC.dim_block)[None, :]
    x = tl.load(heads + channels, mask=is_head & (channels < SPEC.dim), other=0.0)
    if p_cos is not None:
        HALF: tl.constexpr = SPEC.turned // 2
        turns = channels < SPEC.turned
        if SPEC.interleaved:
            is_low, partners, pairs = channels % 2 == 0, channels ^ 1, channels // 2
        else:
            is_low, partners, pairs = channels < HALF, (channels + HALF) % SPEC.turned, channels % HALF
        places = table_row * SPEC.table_width + (channels if SPEC.by_channel else pairs)
        cos = tl.load(p_cos + places, mask=turns, other=1.0).to(tl.float32)
        sin = tl.load(p_sin + places, mask=turns, other=0.0).to(tl.float32)
        partner = tl.load(heads + partners, mask=is_head & turns, other=0.0).to(tl.float32)
        x = (x.to(tl.float32) * cos + partner * tl.where(is_low, -sin, sin)).to(x.dtype)
    return x


@triton.jit
def _capped(scores, softcap, SPEC: tl.constexpr):
    if SPEC.softcap:
        scores = softcap * (2.0 * tl.sigmoid(2.0 * scores / softcap) - 1.0)
    return scores


@triton.jit
def _tile(keys, values, first, held, newest, SPEC: tl.constexpr):
    """[block, dim_block] of each, and which of those slots count. The new token's slot holds an expired key."""
    places = first + tl.arange(0, SPEC.block)
    is_seen = (places < held) & (places != newest)
    offsets, inside = places[:, None] * SPEC.dim, is_seen[:, None] & (tl.arange(0, SPEC.dim_block) < SPEC.dim)[None, :]
    return tl.load(keys + offsets, mask=inside, other=0.0), tl.load(values + offsets, mask=inside, other=0.0), is_seen


@triton.jit
def _attend(q, keys, values, is_seen, top, weight, total, scale, softcap, SPEC: tl.constexpr):
    scores = _capped(tl.dot(q, tl.trans(keys), input_precision="ieee") * scale, softcap, SPEC)
    scores = tl.where(is_seen[None, :], scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    kept, odds = tl.exp(top - higher), tl.exp(scores - higher[:, None])
    total = tl.dot(odds.to(values.dtype), values, total * kept[:, None], input_precision="ieee")
    return higher, weight * kept + tl.sum(odds, 1), total


@kernel
def cached_attention_kernel(
    p_q, p_k, p_v, KEYS, VALUES, p_lengths, p_cos, p_sin, OUT, PARTS, q_pitch: tl.int32, k_pitch: tl.int32,
    v_pitch: tl.int32, table_rows: tl.int32, slots: tl.int32, shares: tl.int32, scale: tl.float32, softcap: tl.float32,
    SPEC: tl.constexpr,
):  # fmt: skip
    """With PARTS [B * H, shares, dim + 1], each share leaves its result there, and the log of its weight."""
    GROUP: tl.constexpr = SPEC.group_block
    BLOCK: tl.constexpr = SPEC.block
    lane, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    row, head = lane // SPEC.kv_heads, lane % SPEC.kv_heads
    members, channels = tl.arange(0, GROUP)[:, None], tl.arange(0, SPEC.dim_block)[None, :]
    is_member, is_channel, one = members < SPEC.group, channels < SPEC.dim, tl.zeros([1, 1], tl.int32)
    cache = lane.to(tl.int64) * slots * SPEC.dim + channels

    # Earlier tokens' steps wrote these.
    length = tl.load(p_lengths + row).to(tl.int32)
    newest, held = length % slots, tl.minimum(length, slots)
    span = tl.cdiv(tl.cdiv(held, shares), BLOCK) * BLOCK
    first_keys, first_values, is_first_seen = _tile(KEYS + cache, VALUES + cache, share * span, held, newest, SPEC)

    await_inputs(SPEC)
    queries = p_q + row * q_pitch + (head * SPEC.group + members) * SPEC.dim
    q = _turned(queries, is_member, p_cos, p_sin, row % table_rows, SPEC)
    k = _turned(p_k + row * k_pitch + head * SPEC.dim + one, one == 0, p_cos, p_sin, row % table_rows, SPEC)
    v = tl.load(p_v + row * v_pitch + head * SPEC.dim + channels, mask=is_channel, other=0.0)

    # Every share starts from the new token's score, and the first gives it its weight.
    top = _capped(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale, softcap, SPEC)
    weight = tl.zeros([GROUP], tl.float32) + tl.where(share == 0, 1.0, 0.0)
    total = weight[:, None] * v.to(tl.float32)
    top, weight, total = _attend(q, first_keys, first_values, is_first_seen, top, weight, total, scale, softcap, SPEC)
    for first in range(share * span + BLOCK, tl.minimum(held, (share + 1) * span), BLOCK):
        keys, values, is_seen = _tile(KEYS + cache, VALUES + cache, first, held, newest, SPEC)
        top, weight, total = _attend(q, keys, values, is_seen, top, weight, total, scale, softcap, SPEC)

    if share == 0:
        tl.store(KEYS + cache + newest * SPEC.dim, k, mask=is_channel)
        tl.store(VALUES + cache + newest * SPEC.dim, v, mask=is_channel)
    heads = lane.to(tl.int64) * SPEC.group + members
    total /= tl.where(weight == 0, 1.0, weight)[:, None]
    if PARTS is None:
        tl.store(OUT + heads * SPEC.dim + channels, total.to(OUT.dtype.element_ty), mask=is_member & is_channel)
    else:
        parts = PARTS + (heads * shares + share) * (SPEC.dim + 1)
        tl.store(parts + channels, total, mask=is_member & is_channel)
        tl.store(parts + SPEC.dim, (top + tl.log(weight))[:, None], mask=is_member)


@kernel
def merge_shares_kernel(PARTS, OUT, shares: tl.int32, SPEC: tl.constexpr):
    """A program has one query head, and SPEC.block covers the shares."""
    head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, SPEC.dim_block)[None, :]
    numbers = tl.arange(0, SPEC.block)[:, None]
    parts = PARTS + (head * shares + numbers) * (SPEC.dim + 1)
    await_inputs(SPEC)
    logs = tl.load(parts + SPEC.dim, mask=numbers < shares, other=-float("inf"))
    results = tl.load(parts + channels, mask=(numbers < shares) & (channels < SPEC.dim), other=0.0)
    weights = tl.exp(logs - tl.max(logs))
    total = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(OUT + head * SPEC.dim + channels, total.to(OUT.dtype.element_ty), mask=channels < SPEC.dim)


def _tiles(device: torch.device, row_bytes: int, is_crowded: bool) -> tuple[int, int, int]:
    """Slots, warps and stages. With many programs, more of them should fit on a multiprocessor."""
    if card(device) == INTERPRETER:
        return 16, 4, 1
    return max(16, min(64, (8192 if is_crowded else 16384) // row_bytes)), 4, 2 if is_crowded else 3


@functools.cache
def _spec(
    device: torch.device, item_bytes: int, heads: int, kv_heads: int, dim: int, style: RotaryStyle, table_width: int,
    softcap: bool, is_crowded: bool,
) -> Spec:  # fmt: skip
    group = heads // kv_heads
    group_block, dim_block = (max(16, triton.next_power_of_2(it)) for it in (group, dim))
    return Spec(
        kv_heads, group, group_block, dim, dim_block, style.turned(table_width), style.interleaved, table_width,
        style.tables == "channels", softcap, overlaps(device), *_tiles(device, dim_block * item_bytes, is_crowded),
    )  # fmt: skip


def _by_row(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 and (x.shape[1] == 1 or x.stride(1) == x.shape[3]) else x.contiguous()


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, cos: Tensor | None,
    sin: Tensor | None, *, scale: float, softcap: float | None, style: RotaryStyle,
) -> Tensor:  # fmt: skip
    (batch, heads, _, dim), (_, kv_heads, slots, _) = q.shape, keys.shape
    spare = card(q.device).multiprocessors // (batch * kv_heads)
    shares = max(1, min(spare, slots // SHORTEST_SHARE, MOST_SHARES))
    table_rows, _, table_width = (1, 1, 0) if cos is None else cos.shape
    spec = _spec(q.device, q.element_size(), heads, kv_heads, dim, style, table_width, softcap is not None, not spare)
    out = q.new_empty(batch, 1, heads, dim)
    parts = q.new_empty(batch * heads, shares, dim + 1, dtype=torch.float32) if shares > 1 else None
    new = tuple(map(_by_row, (q, k, v)))
    tables = (None if it is None else dense(it) for it in (cos, sin))
    launch(
        cached_attention_kernel, batch * kv_heads * shares, spec, (*new, keys, values, lengths, *tables, out, parts),
        *(it.stride(0) for it in new), table_rows, slots, shares, scale, softcap or 0.0,
    )  # fmt: skip
    if parts is not None:
        launch(merge_shares_kernel, batch * heads, spec._replace(block=MOST_SHARES), (parts, out), shares)
    return out
