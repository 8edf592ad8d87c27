"""Attention's mask in full, for code that needs it as a tensor."""

import torch
from torch import Tensor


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
