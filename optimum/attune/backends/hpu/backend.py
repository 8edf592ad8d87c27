"""The bridge's fused operations where it has them, and `portable` for the rest."""

from typing import Any

import torch
from torch import Tensor

from ..base import Call, RotaryStyle, wrong_device
from ..portable import PortableBackend
from . import bridge
from .attention import fused_attention
from .layers import fused_rms_norm, fused_rotary

_NOT_FUSED = {
    "softcap": "FusedSDPA has no soft cap",
    "sinks": "FusedSDPA has no documented backward for sinks",
    "bias_gradient": "FusedSDPA gives a bias no gradient",
}
_LAYER_PARTS = {"rms_norm": ("normalization", "FusedRMSNorm"), "rotary": ("kernels", "RotaryPosEmbeddingHelperV1")}


class HpuBackend(PortableBackend):
    """The recurrences are `portable`'s: chunked matrix products in static shapes are what a Gaudi wants."""

    name = "hpu"

    def __init__(self) -> None:
        super().__init__()
        self._fused_sdpa: Any = None  # Set when a call is accepted, so that torch.compile never traces the search.
        self._layer_parts: dict[str, Any] = {}

    def reasons(self, call: Call) -> list[str]:
        found = bridge.find()
        reasons = wrong_device(call, "hpu")
        if isinstance(found, str):
            return [*reasons, found]
        if call.dtype == torch.float64:
            reasons.append("Gaudi holds float64 as float32")
        if call.operation == "attention":
            self._fused_sdpa = found.fused_sdpa
            reasons += [found.no_fused_sdpa] if found.no_fused_sdpa else []
            reasons += ["FusedSDPA is not documented for float16"] if call.dtype == torch.float16 else []
            reasons += [reason for feature, reason in _NOT_FUSED.items() if feature in call.features]
        elif call.operation in _LAYER_PARTS:
            part = self._layer_parts[call.operation] = bridge.fused_operation(*_LAYER_PARTS[call.operation])
            reasons += [part] if isinstance(part, str) else []
            if call.operation == "rotary" and call.dtype == torch.float16:
                reasons.append("the fused rotary embedding is not documented for float16")
            if "interleaved" in call.features:
                reasons.append("the fused rotary embedding pairs the halves of a head")
        return reasons + super().reasons(call)

    def priority(self, call: Call) -> int | None:
        return 50

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, softcap: Any, sinks: Any, **options: Any) -> Tensor:
        return fused_attention(self._fused_sdpa, q, k, v, **options)

    def rms_norm(
        self, x: Tensor, weight: Tensor, residual: Tensor | None, *, eps: float, unit_offset: bool, rounds_once: bool
    ) -> tuple[Tensor, Tensor]:
        stream = x if residual is None else x + residual
        return fused_rms_norm(self._layer_parts["rms_norm"], stream, weight, eps, unit_offset, rounds_once), stream

    def rotary(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, style: RotaryStyle) -> tuple[Tensor, Tensor]:
        fused = self._layer_parts["rotary"]
        return fused_rotary(fused, q, cos, sin, style), fused_rotary(fused, k, cos, sin, style)
