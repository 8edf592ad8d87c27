"""The definition of each operation: slow, obvious, and the tests' oracle in float64."""

import functools
import itertools
import math

import torch
from torch import Tensor

from . import devices
from .base import Backend, Call
from .reference_layers import ReferenceLayers
from .reference_loss import ReferenceLoss
from .reference_recurrences import ReferenceRecurrences


class ReferenceBackend(ReferenceLayers, ReferenceLoss, ReferenceRecurrences, Backend):
    name = "reference"

    def priority(self, call: Call) -> int | None:
        return 0 if "transformed" in call.features else None

    def attention(
        self,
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
            rows = (x.where(own, 0.0) for x in (q, k, v))  # a row of the batch for each sequence
            return attend(*rows, bias, visible & own.transpose(1, 2) & own.transpose(1, 3)).where(own, 0.0).sum(0, True)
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


def visible_keys(
    q_len: int,
    k_len: int,
    causal: bool,
    window: int | None,
    key_mask: Tensor | None,
    cu_seqlens: Tensor | None,
    device: torch.device,
) -> Tensor:
    """Bool [B or 1, 1, Tq, Tk]: True where a query may see a key."""
    key_position = torch.arange(k_len, device=device)
    distance = torch.arange(k_len - q_len, k_len, device=device)[:, None] - key_position
    visible = torch.ones(1, 1, q_len, k_len, dtype=torch.bool, device=device)
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance.abs() < window)
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    if cu_seqlens is not None:
        sequence = (key_position[:, None] >= cu_seqlens[1:]).sum(dim=1)
        visible = visible & (sequence[:, None] == sequence)
    return visible
