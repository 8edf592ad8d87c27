"""The norm and the rotary embedding through the bridge's fused operations, which take one dtype at a time."""

from typing import Any

import torch
from torch import Tensor

from ..base import RotaryStyle


def fused_rms_norm(
    fused: Any, stream: Tensor, weight: Tensor, eps: float, unit_offset: bool, rounds_once: bool
) -> Tensor:
    if unit_offset or rounds_once:  # In half precision, 1 + weight would lose most of the weight's digits.
        return fused.apply(stream.float(), weight.float() + float(unit_offset), eps).to(stream.dtype)
    dtype = torch.promote_types(stream.dtype, weight.dtype)
    return fused.apply(stream.to(dtype), weight.to(dtype), eps)


def fused_rotary(fused: Any, x: Tensor, cos: Tensor, sin: Tensor, style: RotaryStyle) -> Tensor:
    """The bridge takes tokens [N, H, D] with tables [N, 1, D]."""
    batch, heads, tokens, dim = x.shape
    if style.tables != "channels":
        cos, sin = (table[..., : style.turned(table.shape[-1]) // 2].repeat(1, 1, 2) for table in (cos, sin))
    turned, dtype = cos.shape[-1], torch.promote_types(x.dtype, cos.dtype)
    rows = x.to(dtype).transpose(1, 2).reshape(-1, heads, dim)
    cos, sin = (table.to(dtype).expand(batch, tokens, turned).reshape(-1, 1, turned) for table in (cos, sin))
    if turned == dim:
        rows = fused.apply(rows, cos, sin, 0)
    else:
        rows = torch.cat([fused.apply(rows[..., :turned], cos, sin, 0), rows[..., turned:]], dim=-1)
    return (rows.to(x.dtype) if style.keeps_dtype else rows).view(batch, tokens, heads, dim).transpose(1, 2)
