"""The definition of each operation: slow, obvious, and the tests' oracle in float64."""

import math

import torch
from torch import Tensor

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
        dtype = torch.promote_types(q.dtype, torch.float32)
        group = q.shape[2] // k.shape[2]
        keys, values = (x.to(dtype).repeat_interleave(group, dim=2) for x in (k, v))
        visible = visible_keys(q.shape[1], k.shape[1], causal, window, key_mask, cu_seqlens, q.device)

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
