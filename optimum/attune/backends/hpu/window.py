"""FusedSDPA's own sliding window. Later bridges have one for inference, and do not say where it ends."""

import functools
import inspect
import os
from typing import Any

import torch
from torch import Tensor

SWITCH = "PT_HPU_SDPA_QKV_SLICE_MODE_FWD"  # The bridge's. Intel's own callers pass a window only with it.


def window_arguments(fused_sdpa: Any, q: Tensor, k: Tensor, v: Tensor, window: int) -> tuple[Any, ...] | None:
    """Those after `softmax_mode`, for causal attention in this window; None if it needs a mask."""
    if torch.compiler.is_compiling() or q.requires_grad or k.requires_grad or v.requires_grad:
        return None
    size = tried_size(fused_sdpa, window, q.shape[1], q.dtype, q.device) if os.environ.get(SWITCH) == "1" else None
    return None if size is None else _arguments(size)


def _arguments(size: int) -> tuple[Any, ...]:
    return True, None, "left", False, False, (size, 0)


@functools.lru_cache(maxsize=256)
def tried_size(fused_sdpa: Any, window: int, length: int, dtype: torch.dtype, device: torch.device) -> int | None:
    """The `window_size` that hides the right keys at this length, which has a say. Each trial reads the card once."""
    if "window_size" not in inspect.signature(fused_sdpa.forward).parameters:
        return None
    # With equal scores, a channel is positive just for the queries that see the one key that has it.
    marked = torch.linspace(0, length - window - 1, 64, device="cpu").long()
    behind = torch.arange(length, device="cpu")[:, None] - marked
    values = (behind == 0).to(device, dtype)[None, None]
    zeros = torch.zeros_like(values)
    for size in (window - 1, window):
        try:
            out = fused_sdpa.apply(zeros, zeros, values, None, 0.0, True, 1.0, "None", *_arguments(size)).cpu()
        except (AssertionError, RuntimeError):
            return None
        if torch.equal(out[0, 0] > 0, (behind >= 0) & (behind < window)):
            return size
    return None
