"""RWKV's token shift, which steps over padding."""

import torch
from torch import Tensor
from torch.nn import functional


def token_shift(x: Tensor, last: Tensor | None = None, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For each position the nearest real token before it, and the last real token of all. Both may be views.

    Args:
        x: `[B, T, C]`.
        last: `[B, C]`, the last real token before `x`. None means zeros.
        mask: Bool `[B, T]`, True for real tokens. A row without any hands `last` through.

    Returns:
        `[B, T, C]` and `[B, C]`, in the dtype of `x`.
    """
    batch, length, channels = x.shape
    first = x.new_zeros(batch, 1, channels) if last is None else last.to(x.dtype).unsqueeze(1)
    if length == 1:
        return first, (x if mask is None else torch.where(mask.unsqueeze(2), x, first)).squeeze(1)
    tokens = torch.cat([first, x], dim=1)
    if mask is not None:
        slots = torch.arange(batch * (length + 1), device=x.device).view(batch, length + 1)
        latest = torch.where(functional.pad(mask, (1, 0), value=True), slots, 0).cummax(1).values
        tokens = tokens.flatten(0, 1).index_select(0, latest.flatten()).view(tokens.shape)
    # The backward pass of one split is one concatenation, where two slices would each fill a tensor of zeros.
    previous, newest = tokens.split([length, 1], dim=1)
    return previous, newest.squeeze(1)
