"""The bridge's fused operations where it has them, and `portable` for the rest."""

from typing import Any

import torch
from torch import Tensor

from ..base import Call, RotaryStyle, wrong_device
from ..kernels.recurrence import recurrence_method
from ..portable import PortableBackend
from . import bridge, recurrences
from .attention import fused_attention
from .layers import fused_layer_norm, fused_rms_norm, fused_rotary

_NOT_FUSED = {
    "softcap": "FusedSDPA has no soft cap",
    "sinks": "FusedSDPA has no documented backward for sinks",
    "bias_gradient": "FusedSDPA gives a bias no gradient",
}
_FUSED = {
    "attention": ("kernels", "FusedSDPA"),
    "rms_norm": ("normalization", "FusedRMSNorm"),
    "rotary": ("kernels", "RotaryPosEmbeddingHelperV1"),
}


class HpuBackend(PortableBackend):
    name = "hpu"
    shares_masks = True
    wkv4 = recurrence_method(name, "wkv4", recurrences.WKV4)
    wkv6 = recurrence_method(name, "wkv6", recurrences.WKV6)
    gsa = recurrence_method(name, "gsa", recurrences.GSA)
    gated_delta_rule = recurrence_method(name, "gated_delta_rule", recurrences.GATED_DELTA_RULE)

    def __init__(self) -> None:
        super().__init__()
        self._fused: dict[str, Any] = {}  # Set when a call is accepted, so that torch.compile never traces the search.

    def reasons(self, call: Call) -> list[str]:
        if elsewhere := wrong_device(call, "hpu"):
            return [*elsewhere, *filter(None, [bridge.known_failure()])]
        if isinstance(found := bridge.find(), str):
            return [found]
        reasons = ["Gaudi holds float64 as float32"] if call.dtype == torch.float64 else []
        if call.operation == "attention":
            reasons += ["FusedSDPA is not tested on first-generation Gaudi"] if bridge.is_first_generation() else []
            reasons += ["FusedSDPA is not documented for float16"] if call.dtype == torch.float16 else []
            reasons += [reason for feature, reason in _NOT_FUSED.items() if feature in call.features]
        if call.operation in _FUSED:
            fused = self._fused[call.operation] = bridge.fused_operation(*_FUSED[call.operation])
            reasons += [fused] if isinstance(fused, str) else []
        return reasons + super().reasons(call)

    def priority(self, call: Call) -> int | None:
        return 50

    def attention(self, q: Tensor, k: Tensor, v: Tensor, *, softcap: Any, sinks: Any, **options: Any) -> Tensor:
        return fused_attention(self._fused["attention"], q, k, v, **options)

    def rms_norm(
        self, x: Tensor, weight: Tensor, residual: Tensor | None, *, eps: float, unit_offset: bool, rounds_once: bool
    ) -> tuple[Tensor, Tensor]:
        stream = x if residual is None else x + residual
        return fused_rms_norm(self._fused["rms_norm"], stream, weight, eps, unit_offset, rounds_once), stream

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *, eps: float, wide: bool
    ) -> tuple[Tensor, Tensor]:
        stream = x if residual is None else x + residual
        return fused_layer_norm(stream, weight, bias, eps), stream

    def rotary(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, style: RotaryStyle) -> tuple[Tensor, Tensor]:
        fused = self._fused["rotary"]
        return fused_rotary(fused, q, cos, sin, style), fused_rotary(fused, k, cos, sin, style)
