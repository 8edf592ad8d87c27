"""torch's fused CUDA kernels, for the calls without masks, where they can be faster than the project's own."""

from typing import Any

import torch
from torch import Tensor

from ..._compat import flash_attention_forward
from ..base import SHORT_QUERY, Backend, Call, wrong_device
from ..kernels.attention import with_positive_scale

_UNSUPPORTED = ("key_mask", "cu_seqlens", "window", "softcap", "sinks", "bias", "dropout")
_HALF = (torch.float16, torch.bfloat16)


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
        if "transformed" in call.features:
            reasons.append("does not run under torch.func or forward-mode derivatives")
        if "huge" in call.features:
            reasons.append("does not take more than 65,535 batch rows or heads, or 2**31 elements")
        return reasons

    def priority(self, call: Call) -> int | None:
        return 60 if _beats_triton(call) else 20

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float, **absent: Any) -> Tensor:
        q, scale = with_positive_scale(q, scale)
        q, k, v = _aligned(q), _aligned(k), _aligned(v)
        has_flash = q.dtype in _HALF and _has_flash(q.device)
        trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if has_flash and q.shape[1] <= SHORT_QUERY and not trains:
            # Left to choose, torch takes cuDNN, and a growing cache would need a new plan for every token.
            lengths = q.shape[1], k.shape[1]
            return flash_attention_forward(q, k, v, None, None, *lengths, 0.0, causal, False, scale=scale)[0]
        group = q.shape[2] // k.shape[2]
        if group > 1 and not has_flash:  # Otherwise torch would fall back to a [Tq, Tk] matrix.
            k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
        out = torch.nn.functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            is_causal=causal,
            scale=scale,
            enable_gqa=group > 1 and has_flash,
        ).transpose(1, 2)
        if trains:
            if torch.compiler.is_compiling():
                return _ContiguousGradient.apply(out)
            out.register_hook(_contiguous_gradient)
        return out


def _contiguous_gradient(d_out: Tensor | None) -> Tensor | None:
    """torch finds cuDNN's backward plan by q, k and v alone, and then reads `d_out` with the strides of the first call.

    So all calls bring one layout: that of an output projection's gradient, which costs a model no copy.
    """
    if d_out is None or (d_out.is_contiguous() and not d_out.storage_offset() % 8):
        return d_out
    return d_out.clone(memory_format=torch.contiguous_format)


class _ContiguousGradient(torch.autograd.Function):
    """The same under torch.compile, which takes no hook here."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        return d_out.contiguous()


def _beats_triton(call: Call) -> bool:
    """As measured on an H200. Other cards keep torch's kernels for all of these calls, as stock does."""
    features = call.features
    if call.dtype not in _HALF or "deterministic" in features:
        return False
    decodes = "short_query" in features and "backward" not in features
    trains_narrow_heads = call.head_dim <= 64 and {"backward", "causal", "grouped_heads"} <= features
    # A small call waits for the host, where torch is quicker. In these large ones the project's kernels win.
    if "large" in features and (decodes or trains_narrow_heads) and _is_hopper(call.device):
        return False
    # cuDNN builds a plan for each new length, which takes as long as dozens of calls. Round lengths recur.
    return decodes or "round_length" in features


def _is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) == (9, 0)


_flash_by_device: dict[torch.device, bool] = {}


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    if device not in _flash_by_device:
        built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
        _flash_by_device[device] = built and torch.cuda.get_device_capability(device) >= (8, 0)
    return _flash_by_device[device]


def _aligned(x: Tensor) -> Tensor:
    """torch's kernels use 16-byte loads and 32-bit offsets without checking that the layout allows them."""
    if torch.compiler.is_compiling():  # A compiler lays it out itself.
        return x
    batch, tokens, heads, dim = x.shape
    stride_b, stride_t, stride_h, stride_d = x.stride()
    extent = (batch - 1) * stride_b + (tokens - 1) * stride_t + (heads - 1) * stride_h + dim
    misaligned = (stride_b | stride_t | stride_h | int(x.storage_offset())) % 8
    if stride_d == 1 and stride_b and stride_t and stride_h and not misaligned and extent < 2**31:
        return x
    return x.new_empty(x.shape).copy_(x)
