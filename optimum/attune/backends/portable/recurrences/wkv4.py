"""wkv4 as two scans over tokens: the running maximum, and then the sums that it scales.

Every channel weighs the tokens differently, so a matrix product would have nothing to share.
"""

import math

import torch
from torch import Tensor

from ...base import wkv4_top
from ...kernels.recurrence import Recurrence, Tensors
from .chunks import Chunks

CHUNK = 1
HEAD_AXES = (2, 2, 0, 0)


def _decay_or_replace(top: Tensor, log_decay: Tensor, key: Tensor) -> Tensor:
    return torch.maximum(top + log_decay, key)


class _Averages:
    """The forward pass. Tensors are `[B, T, C]`, and the numerator and denominator together `[B, T, 2, C]`."""

    def __init__(self, call: Recurrence, chunks: Chunks) -> None:
        k, v, self.w, u = (x.to(call.state[0].dtype) for x in call.inputs)
        mask = k.new_ones(k.shape[:2], dtype=torch.bool) if call.key_mask is None else call.key_mask
        self.real = real = chunks.pad(mask)[..., None]
        self.k, self.v = k, v = chunks.pad(k).where(real, -math.inf), chunks.pad(v).where(real, 0.0)
        log_decay = self.w.where(real, 0.0)

        self.top, next_top, final_top = chunks.scan(log_decay, k, wkv4_top(*call.state), _decay_or_replace)
        # In this order a small decay survives beside a large maximum, whatever rounding did to that maximum.
        self.log_kept = ((self.top - next_top).where(self.top != next_top, 0.0) + log_decay)[:, :, None]
        self.share = (k - next_top).exp().where(real, 0.0)
        increments = torch.stack([self.share * v, self.share], dim=2)
        self.sums, _, final = chunks.scan(self.log_kept, increments, torch.stack(call.state[:2], dim=1))
        self.final = (*final.unbind(dim=1), final_top)

        scale = torch.maximum(self.top, k + u)
        past, present = (self.top - scale).exp(), (k - scale + u).exp()
        total = past * self.sums[:, :, 1] + present
        self.past, self.present = (past / total).where(real, 0.0), (present / total).where(real, 0.0)
        self.out = self.past * self.sums[:, :, 0] + self.present * v


def forward(call: Recurrence, chunks: Chunks) -> Tensors:
    averages = _Averages(call, chunks)
    return chunks.unpad(averages.out), *averages.final


def backward(call: Recurrence, chunks: Chunks, d_out: Tensor, d_final: Tensors) -> Tensors:
    it = _Averages(call, chunks)
    d_out = chunks.pad(d_out).to(it.out.dtype).where(it.real, 0.0)
    d_past = d_out * it.past
    increments = torch.stack([d_past, -d_past * it.out], dim=2)
    d_sums, _, d_initial = chunks.scan_back(it.log_kept, increments, torch.stack(d_final[:2], dim=1))
    d_bonus = d_past * it.present * (it.v * it.sums[:, :, 1] - it.sums[:, :, 0])
    d_k = d_bonus + it.share * (d_sums[:, :, 0] * it.v + d_sums[:, :, 1])
    d_v = d_out * it.present + it.share * d_sums[:, :, 0]
    d_w = (it.log_kept.exp() * d_sums * it.sums).sum(dim=2)
    d_numerator, d_denominator = d_initial.unbind(dim=1)
    d_top = d_numerator * call.state[0] + d_denominator * call.state[1]

    if call.output_final_state:
        # The final maximum scales the final sums. Its gradient goes back to the key that set it; a tie shares it.
        d_final_top = d_final[2] - d_final[0] * it.final[0] - d_final[1] * it.final[1]
        passed = (((it.top - it.k + it.w).sign() + 1) / 2).where(it.real, 1.0)
        arriving, _, d_first_top = chunks.scan_back(passed.log(), torch.zeros_like(passed), d_final_top)
        d_k, d_w, d_top = d_k + arriving * (1 - passed), d_w + arriving * passed, d_top + d_first_top
    d_w, d_u = d_w.where(it.real, 0.0).sum(dim=(0, 1)), d_bonus.sum(dim=(0, 1))
    return chunks.unpad(d_k), chunks.unpad(d_v), d_w, d_u, d_numerator, d_denominator, d_top
