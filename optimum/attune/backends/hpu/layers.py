"""The norms and the rotary embedding through the bridge's fused operations, which take one dtype at a time."""

from typing import Any

import torch
from torch import Tensor

from ..._compat import DisableAutocast
from ..base import RotaryStyle


def fused_rms_norm(
    fused: Any, stream: Tensor, weight: Tensor, eps: float, unit_offset: bool, rounds_once: bool
) -> Tensor:
    if unit_offset or rounds_once:  # In half precision, 1 + weight would lose most of the weight's digits.
        return fused.apply(stream.float(), weight.float() + float(unit_offset), eps).to(stream.dtype)
    dtype = torch.promote_types(stream.dtype, weight.dtype)
    return fused.apply(stream.to(dtype), weight.to(dtype), eps)


def fused_layer_norm(stream: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """torch's own is one kernel on a Gaudi. The models that come here spell theirs out in float32."""
    with DisableAutocast():
        bias = None if bias is None else bias.float()
        return torch.nn.functional.layer_norm(stream.float(), weight.shape, weight.float(), bias, eps).to(stream.dtype)


def fused_rotary(fused: Any, x: Tensor, cos: Tensor, sin: Tensor, style: RotaryStyle) -> Tensor:
    """The bridge takes tokens [N, H, D] with tables [N, 1, D], and has a backward pass only for paired halves."""
    batch, heads, tokens, dim = x.shape
    turned, dtype = style.turned(cos.shape[-1]), torch.promote_types(x.dtype, cos.dtype)
    if style.tables != "channels":
        cos, sin = (table[..., : turned // 2].repeat(1, 1, 2) for table in (cos, sin))
    elif style.interleaved:
        cos, sin = (_regrouped(table, (-1, 2)) for table in (cos, sin))
    cos, sin = (table.to(dtype).expand(batch, tokens, turned).reshape(-1, 1, turned) for table in (cos, sin))
    rows = x.to(dtype).transpose(1, 2).reshape(-1, heads, dim)
    part = rows if turned == dim else rows[..., :turned]
    if style.interleaved:
        part = _regrouped(fused.apply(_regrouped(part, (-1, 2)), cos, sin, 0), (2, -1))
    else:
        part = fused.apply(part, cos, sin, 0)
    rows = part if turned == dim else torch.cat([part, rows[..., turned:]], dim=-1)
    return (rows.to(x.dtype) if style.keeps_dtype else rows).view(batch, tokens, heads, dim).transpose(1, 2)


def _regrouped(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """The channels, written into the grid by rows and read by columns."""
    return x.unflatten(-1, grid).mT.flatten(-2)
