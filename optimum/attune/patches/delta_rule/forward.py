"""The `forward` of a recognised gated delta layer."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from ..._pickles import stored_as
from ...backends.registry import name_if_any, requested_name
from ...ops._checks import is_transformed
from ...runtime.packing import UnpackingCache
from ..attention.recompute import request_for
from ..calls import by_name
from ..snapshot import remembered
from ..state import STATE, Wrapper
from .layer import Backends, Plan, has_past, run_layer
from .projections import PROJECTIONS
from .recognition import plan_or_reason
from .sequences import KEYWORD, Sequences

PLAN = "delta rule"  # the setting that torch.compile reads, as it cannot try the layer again
_KNOWN_CACHES = ("transformers.", "optimum.attune.")


@stored_as("delta rule")
def delta_forward(forward: Wrapper, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    sequences, state, is_compiling = kwargs.pop(KEYWORD, None), getattr(layer, STATE), torch.compiler.is_compiling()
    inputs = by_name(layer, args, kwargs)
    if inputs is None or not isinstance(hidden := inputs.get("hidden_states"), Tensor) or hidden.ndim != 3:
        return forward(layer, *args, **kwargs)
    cache = inputs.get("cache_params") if inputs.get("cache") is None else inputs["cache"]
    cache = cache.filled if type(cache) is UnpackingCache else cache
    plan = Plan(*state.settings[PLAN]) if is_compiling else remembered(layer, plan_or_reason, watched_parts)
    sequences = sequences or Sequences(inputs.get("attention_mask"), inputs.get("cu_seq_lens_q"))
    if reason := plan if isinstance(plan, str) else _call_reason(layer, inputs, cache, sequences):
        if not is_compiling:
            state.counters.missed("delta", reason)
        if sequences.cu_seqlens is not None and sequences.cu_seqlens is not inputs.get("cu_seq_lens_q"):
            raise ValueError(f"{type(layer).__name__} cannot keep the batch's documents apart: {reason}")
        return forward(layer, **inputs | {"attention_mask": sequences.real})

    request = state.options.backend
    if not is_compiling:
        state.counters.took("delta")
        # A checkpointed layer must save the same tensors when it runs again, after a `use_backend` block has closed.
        trains = layer.training or torch.is_grad_enabled()
        request = request or (request_for(layer, None).backend if trains else requested_name())
    rule = _rule_backend(hidden.device, hidden.dtype, layer.head_k_dim, layer.head_v_dim, is_transformed(), request)
    fuses = state.options.fuse_layers is not False and not is_compiling
    return run_layer(layer, plan, Backends(rule, fuses, request), hidden, cache, sequences)  # type: ignore[arg-type]


def watched_parts(layer: Any) -> list[nn.Module]:
    """Projections are called as they are, so no edit of them changes the plan."""
    names = ("conv1d", *{it.norm for it in PROJECTIONS.values()})
    return [layer._modules[name] for name in names if name in layer._modules]


def _call_reason(layer: Any, inputs: dict[str, Any], cache: Any, sequences: Sequences) -> str | None:
    if sequences.real is not None and (not isinstance(sequences.real, Tensor) or sequences.real.ndim != 2):
        return "its mask is of another kind"
    if sequences.cu_seqlens is None and inputs.get("seq_idx") is not None:
        return "only seq_idx marks its documents"
    if cache is None:
        return None
    kept = cache.layers[layer.layer_idx] if layer.layer_idx < len(getattr(cache, "layers", ())) else None
    if not isinstance(kept, LinearAttentionLayer) or not type(kept).__module__.startswith(_KNOWN_CACHES):
        return "its cache is of another kind"
    if kept.record_past:
        return "its cache records earlier states"
    return "it continues a cache" if sequences.cu_seqlens is not None and has_past(layer, cache) else None


@torch.compiler.assume_constant_result
def _rule_backend(
    device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int, transformed: bool, request: str | None
) -> str:
    """A backend that was asked for its attention need not have the rule."""
    call = ("gated_delta_rule", device, dtype, key_dim, value_dim), ("transformed",) * transformed
    return name_if_any(*call, request) or name_if_any(*call, None) or "reference"
