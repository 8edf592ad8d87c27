"""What a model call has found out about its batch, so that building the mask need not read the device again."""

import torch
from torch import Tensor


class Layout:
    """Given as `attention_mask` to a call with nothing cached. transformers hands it to `build_mask` as it is."""

    ndim = 4

    def __init__(
        self,
        tokens: Tensor,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        longest: int | None = None,
    ) -> None:
        batch, length = tokens.shape[:2]
        self.shape = (batch, 1, length, length)
        self.device: torch.device = tokens.device
        self.key_mask = key_mask  # bool [B, T]
        self.cu_seqlens = cu_seqlens  # over the batch's rows laid end to end
        self.longest = length if longest is None else longest  # No sequence has more tokens.
