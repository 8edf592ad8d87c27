"""torch's fused CUDA kernels, for the calls without masks, where they can be faster than the project's own."""

from typing import Any

import torch
from torch import Tensor

from .attention_kernels import SHORT_QUERY, with_positive_scale
from .base import Backend, Call, wrong_device

_UNSUPPORTED = ("key_mask", "cu_seqlens", "window", "softcap", "sinks", "bias", "dropout")
_HALF = (torch.float16, torch.bfloat16)
_MAX_BATCH = 65_535  # torch puts the batch on a grid axis of this size


class SdpaBackend(Backend):
    name = "sdpa"

    def reasons(self, call: Call) -> list[str]:
        reasons = wrong_device(call, "cuda")
        if call.dtype not in (*_HALF, torch.float32):
            reasons.append(f"has no fused {call.dtype} kernels")
        elif call.dtype == torch.bfloat16 and not reasons and torch.cuda.get_device_capability(call.device) < (8, 0):
            reasons.append("has no fused bfloat16 kernels below compute capability 8.0")
        if call.head_dim != call.value_dim or call.head_dim % 8 or call.head_dim > 256:
            reasons.append(f"needs one head size, a multiple of 8 up to 256, got {call.head_dim} and {call.value_dim}")
        reasons += [f"does not take {feature}" for feature in _UNSUPPORTED if feature in call.features]
        if {"causal", "unequal_lengths"} <= call.features:
            reasons.append("aligns causal attention at the first key, so it needs as many queries as keys")
        return reasons

    def priority(self, call: Call) -> int | None:
        if call.dtype not in _HALF or "deterministic" in call.features:
            return 20
        # cuDNN builds a plan for each new length, which takes as long as hundreds of calls. Round lengths recur.
        plan_pays = "round_length" in call.features
        one_cheap_launch = "short_query" in call.features and "backward" not in call.features
        return 60 if plan_pays or one_cheap_launch else 20

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, **absent: Any) -> Tensor:
        if q.shape[0] > _MAX_BATCH:
            parts = zip(q.split(_MAX_BATCH), k.split(_MAX_BATCH), v.split(_MAX_BATCH), strict=True)
            return torch.cat([self.attention(*part, causal=causal, scale=scale) for part in parts])
        q, scale = with_positive_scale(q, scale)
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
        has_flash = q.dtype in _HALF and _has_flash(q.device)
        trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if has_flash and q.shape[1] <= SHORT_QUERY and not trains:
            # Left to choose, torch takes cuDNN, and a growing cache would need a new plan for every token.
            return _flash(q, k, v, None, None, q.shape[1], k.shape[1], 0.0, causal, False, scale=scale)[0]
        group = q.shape[2] // k.shape[2]
        if group > 1 and not has_flash:  # Otherwise torch would fall back to a [Tq, Tk] matrix.
            k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
        return torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            is_causal=causal,
            scale=scale,
            enable_gqa=group > 1 and has_flash,
        ).transpose(1, 2)


_flash = torch.ops.aten._flash_attention_forward.default
_flash_by_device: dict[torch.device, bool] = {}


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    if device not in _flash_by_device:
        built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
        _flash_by_device[device] = built and torch.cuda.get_device_capability(device) >= (8, 0)
    return _flash_by_device[device]


def _aligned(x: Tensor) -> Tensor:
    """torch's kernels make 16-byte loads without checking that they can."""
    if torch.compiler.is_compiling():  # The compiler lays their operands out itself.
        return x
    stride_b, stride_t, stride_h, stride_d = x.stride()
    if (
        stride_d == 1
        and stride_b
        and stride_t
        and stride_h
        and not (stride_b | stride_t | stride_h | x.storage_offset()) % 8
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)
