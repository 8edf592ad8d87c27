"""The project's own Triton kernels. Nothing here imports Triton until a call could run on it."""

import functools
import os
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from ..base import Backend, Call
from ..kernels.attention import AttentionProblem, attention_method, passes_of, with_positive_scale
from ..kernels.recurrence import recurrence_method
from ..kernels.refusals import transform_reasons
from ..kernels.table import kernels_of
from ..kernels.unit_rows import unit_rows
from .decoding import TritonDecoding
from .delta_layer import DeltaLayerKernels
from .experts import TritonExperts
from .layers.chain import Chains
from .layers.operations import LayerKernels
from .loss import TritonLoss

MAX_HEAD_DIM = 256  # of attention, and of the keys of the gated delta rule
MAX_NORM_WIDTH = 16384  # A row is held in registers.
OLDEST_TRITON = (3, 6)
OLDEST_CAPABILITY = (8, 0)


class TritonBackend(LayerKernels, DeltaLayerKernels, Chains, TritonDecoding, TritonExperts, TritonLoss, Backend):
    name = "triton"
    wkv4 = recurrence_method(name, "wkv4", f"{__name__}.recurrences.wkv4")
    wkv6 = recurrence_method(name, "wkv6", f"{__name__}.recurrences.wkv6")
    gsa = recurrence_method(name, "gsa", f"{__name__}.recurrences.gsa")
    _delta_rule = recurrence_method(name, "gated_delta_rule", f"{__name__}.recurrences.gated_delta_rule")
    _attention = attention_method(name, f"{__name__}.attention.launchers")
    attention_passes = staticmethod(functools.partial(passes_of, name))

    def reasons(self, call: Call) -> list[str]:
        reasons = _device_reasons(call.device)
        if call.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            reasons.append(f"has no {call.dtype} kernels")
        elif call.dtype == torch.bfloat16 and not reasons and _interpreting():
            reasons.append("Triton's interpreter has no bfloat16 arithmetic")
        if call.operation.endswith("attention") and max(call.head_dim, call.value_dim) > MAX_HEAD_DIM:
            reasons.append(f"head sizes go up to {MAX_HEAD_DIM}, got {max(call.head_dim, call.value_dim)}")
        if call.operation == "gated_delta_rule" and call.head_dim > MAX_HEAD_DIM:
            reasons.append(f"key sizes go up to {MAX_HEAD_DIM}, got {call.head_dim}")
        if call.operation.endswith(("_norm", "chain")) and call.head_dim > MAX_NORM_WIDTH:
            reasons.append(f"a norm's width goes up to {MAX_NORM_WIDTH}, got {call.head_dim}")
        if "tensor_subclass" in call.features:
            reasons.append("a sharded or quantised tensor is not plain memory")
        return reasons + transform_reasons(call)

    def priority(self, call: Call) -> int | None:
        return None if _interpreting() else 50

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        q, options["scale"] = with_positive_scale(q, options["scale"])
        return self._attention(q, k, v, **options)

    def repeat_of_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
        problem = AttentionProblem(q, k, v, None, None, None, None, None, False, scale, None, None, 0.0)
        is_plain = q.is_cuda and with_positive_scale(q, scale)[0] is q
        return kernels_of(self.name, "attention").repeat_of(problem) if is_plain else None

    def gated_delta_rule(self, q: Tensor, k: Tensor, *others: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        if q.dtype == torch.float16 and options["use_qk_l2norm_in_kernel"] and q.shape[1] > 1:
            # The kernels put the inverse lengths of q and k into their other operands, which float16 may not hold.
            q, k, options["use_qk_l2norm_in_kernel"] = unit_rows(q).half(), unit_rows(k).half(), False
        return self._delta_rule(q, k, *others, **options)


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _device_reasons(device: torch.device) -> list[str]:
    if device.type == "cpu" and _interpreting():
        return _import_reasons()
    if device.type != "cuda":
        return [f"needs cuda tensors (or cpu tensors under TRITON_INTERPRET=1), got {device.type}"]
    if torch.version.hip:
        return ["its kernels are built for NVIDIA cards, and this torch is for ROCm"]
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CAPABILITY:
        return [f"needs compute capability 8.0 or newer, got {capability[0]}.{capability[1]}"]
    return _import_reasons() or _driver_reasons()


def _import_reasons() -> list[str]:
    try:
        import triton
    except ImportError as error:
        return [f"Triton cannot be imported: {error}"]
    if Version(triton.__version__).release < OLDEST_TRITON:
        return [f"needs Triton 3.6 or newer, got {triton.__version__}"]
    return []


def _driver_reasons() -> list[str]:
    """Triton builds a small C module on first use, which fails on machines without a compiler."""
    import triton

    try:
        if not _interpreting():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return [f"Triton cannot reach the GPU: {error}"]
    return []
