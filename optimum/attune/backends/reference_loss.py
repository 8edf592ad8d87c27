"""The definition of the loss on a linear head."""

import torch
from torch import Tensor


def plain_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    ignore_index: int,
    softcap: float | None,
    divisor: Tensor | float | None,
) -> Tensor:
    """From the whole matrix of logits."""
    logits = torch.nn.functional.linear(hidden, weight).to(torch.promote_types(hidden.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if divisor is None:
        return torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index)
    return torch.nn.functional.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum") / divisor


class ReferenceLoss:
    linear_cross_entropy = staticmethod(plain_loss)
