"""The short causal convolution, with its SiLU, that makes a linear attention layer's queries, keys and values."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..backends import registry
from ..backends.base import Operation
from ._layer_call import backend_for, checked_dtype, widened
from ._packing import checked_cu_seqlens


def short_convolution(
    x: Tensor, weight: Tensor, *, widths: tuple[int, int, int], cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Convolve each channel of `x` `[B, T, C]` with its row of `weight` `[C, W]`, and split the result by `widths`.

    The last weight is the token's own. No token sees one of another row or sequence. Results have the dtype of `x`.
    """
    dtype = checked_dtype(x=x, weight=weight)
    if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[2] or not weight.shape[1]:
        raise ValueError(f"x must be [B, T, C] and weight [C, W], got {list(x.shape)} and {list(weight.shape)}")
    if len(widths) != 3 or min(widths) < 1 or sum(widths) != x.shape[2]:
        raise ValueError(f"widths must be three sizes that add up to the {x.shape[2]} channels, got {widths}")
    if cu_seqlens is not None:
        cu_seqlens = checked_cu_seqlens(cu_seqlens, x.shape[0], x.shape[1], x.device)
    chosen = backend_for("short_convolution", x, dtype, backend)
    return chosen.short_convolution(x, weight, widths=widths, cu_seqlens=cu_seqlens)


def _reference(
    x: Tensor, weight: Tensor, *, widths: tuple[int, int, int], cu_seqlens: Tensor | None
) -> tuple[Tensor, ...]:
    tokens, reach = x.shape[1], weight.shape[1] - 1
    wide, weights = pad(widened(x), (0, 0, reach, 0)), widened(weight).T.contiguous().unbind()
    if cu_seqlens is not None:
        starts = cu_seqlens[1:].clamp(0, tokens) + reach
        marks = starts.new_zeros(reach + tokens + 1).index_add(0, starts, torch.ones_like(starts))
        sequence = marks.cumsum(0, dtype=torch.int32)[:-1, None]
    total = wide[:, reach:] * weights[reach]
    for first in range(reach):
        earlier = wide[:, first : first + tokens]
        if cu_seqlens is not None:
            earlier = torch.where(sequence[first : first + tokens] == sequence[reach:], earlier, 0.0)
        total = torch.addcmul(total, earlier, weights[first])
    return silu(total).to(x.dtype).split(list(widths), dim=2)


registry.declare(Operation("short_convolution", _reference))
