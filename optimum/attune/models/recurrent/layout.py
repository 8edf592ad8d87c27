"""Where the padding and the documents of one call lie. Nothing here reads a tensor's values on the host."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..token_shift import token_shift


class Layout(NamedTuple):
    """At most one of the two is given."""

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
    """As in transformers, `position_ids` mark documents only in a call with neither a mask nor a `carried` state."""
    batch, length = hidden.shape[:2]
    if cu_seqlens is not None:
        if batch != 1 or attention_mask is not None or carried:
            raise ValueError("cu_seqlens needs a batch of one row, with no attention_mask and no state")
        if cu_seqlens.dim() != 1 or cu_seqlens.is_floating_point():
            raise ValueError(f"cu_seqlens must be a vector of integers, got {cu_seqlens.dtype} {[*cu_seqlens.shape]}")
        document = torch.bucketize(torch.arange(length, device=hidden.device), cu_seqlens.to(hidden.device), right=True)
        return Layout(starts=functional.pad(document.diff() != 0, (1, 0)).unsqueeze(0))
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.shape[0] != batch or attention_mask.shape[1] < length:
            raise ValueError(
                f"attention_mask must have shape [B, T] = {[batch, length]}, after any columns for earlier tokens, "
                f"got {list(attention_mask.shape)}"
            )
        return Layout(real=attention_mask[:, -length:].to(hidden.device, torch.bool))
    if position_ids is not None and not carried and length > 1:
        if position_ids.dim() != 2 or position_ids.shape[0] not in (1, batch) or position_ids.shape[1] != length:
            raise ValueError(f"position_ids must have shape [B, T] = {[batch, length]}, got {[*position_ids.shape]}")
        return Layout(starts=functional.pad(position_ids.to(hidden.device).diff() != 1, (1, 0)))
    return Layout()
