"""Where the padding and the documents of one call lie."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...runtime.batch import can_read, restarts
from ..token_shift import token_shift


class Layout(NamedTuple):
    real: Tensor | None = None  # bool [B, T]: False for padding
    starts: Tensor | None = None  # bool [B, T]: True where a packed document follows another

    def shift(self, x: Tensor, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """`token_shift` that also stops at the start of a document."""
        previous, newest = token_shift(x, last, self.real)
        if self.starts is not None:
            previous = previous.masked_fill(self.starts.unsqueeze(2), 0)
        # As a view, the one token would keep the whole sequence in memory for as long as the state lives.
        return previous, newest if x.shape[1] == 1 else newest.clone()


def layout_of(
    hidden: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cu_seqlens: Tensor | None, carried: bool
) -> Layout:
    """`position_ids` mark no documents after a `carried` state. Without a mask, any jump does, as in transformers."""
    batch, length = hidden.shape[:2]
    if cu_seqlens is not None:
        if batch != 1 or attention_mask is not None or carried:
            raise ValueError("cu_seqlens needs a batch of one row, with no attention_mask and no state")
        if cu_seqlens.dim() != 1 or cu_seqlens.is_floating_point():
            raise ValueError(f"cu_seqlens must be a vector of integers, got {cu_seqlens.dtype} {[*cu_seqlens.shape]}")
        document = torch.bucketize(torch.arange(length, device=hidden.device), cu_seqlens.to(hidden.device), right=True)
        return Layout(starts=functional.pad(document.diff() != 0, (1, 0)).unsqueeze(0))
    real = None
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.shape[0] != batch or attention_mask.shape[1] < length:
            raise ValueError(
                f"attention_mask must have shape [B, T] = {[batch, length]}, after any columns for earlier tokens, "
                f"got {list(attention_mask.shape)}"
            )
        # A copy in training: the caller may fill theirs again before the backward pass.
        real = attention_mask[:, -length:].to(hidden.device, torch.bool, copy=torch.is_grad_enabled()).contiguous()
    if position_ids is None or carried or length == 1:
        return Layout(real)
    if position_ids.dim() != 2 or position_ids.shape[0] not in (1, batch) or position_ids.shape[1] != length:
        if real is not None:
            return Layout(real)
        raise ValueError(f"position_ids must have shape [B, T] = {[batch, length]}, got {[*position_ids.shape]}")
    positions = position_ids.to(hidden.device)
    begins = positions.diff() != 1 if real is None else restarts(real, positions.expand(batch, length))
    if real is not None and can_read(begins) and not begins.any():
        return Layout(real)  # Padded batches often bring positions, and documents cost every layer some work.
    return Layout(real, functional.pad(begins, (1, 0)))
