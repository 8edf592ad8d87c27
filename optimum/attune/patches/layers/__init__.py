"""Fused norms, rotary embeddings and gated activations, in each layer and part that gives their numbers."""

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from ...families import family_of
from ..patcher import REPLACED, Patcher
from .attention import AttentionPlan
from .forward import fused_forward, gelu_forward, plan_of
from .layer import LayerPlan
from .mlp import MlpPlan, activation_of
from .norm import NormPlan

_LABELS = {NormPlan: "norms", MlpPlan: "gated activation", AttentionPlan: "rotary embedding", LayerPlan: ""}
_OFF = "fuse_layers is off"
_UNKNOWN = "none of its parts gives the numbers of a fused operation"


def fuse_layers(patcher: Patcher) -> None:
    """Parts are wrapped as well as their layer, which calls those that have hooks as modules."""
    fused: dict[nn.Module, str] = {}
    modules = [it for it in patcher.modules.values() if not _is_our_own(patcher, it) and not family_of(it).keeps_bits]
    for module in modules:
        if patcher.options(module).fuse_layers is False or not patcher.can_wrap(module):
            continue
        if (plan := plan_of(module)) is not None:
            patcher.wrap(module, fused_forward)
            fused[module] = _LABELS[type(plan)]
        elif type(module) is NewGELUActivation and _in_verified_family(patcher, module) and activation_of(module):
            patcher.wrap(module, gelu_forward)
            fused[module] = "activation"

    for layer in (it for it in modules if isinstance(it, GradientCheckpointingLayer)):
        options = patcher.options(layer)
        labels = sorted({fused[part] for part in layer.modules() if part in fused} - {""})
        if not labels:
            reason = _OFF if options.fuse_layers is False else _UNKNOWN if patcher.can_wrap(layer) else REPLACED
            patcher.report("layers", layer, False, reason)
            continue
        where = "a backend" if options.backend is None else f"backend {options.backend!r}"
        patcher.report("layers", layer, True, f"fused where {where} has them: {', '.join(labels)}")
        for part in layer.modules():
            if not patcher.can_wrap(part) and (part is layer or plan_of(part) is not None):
                patcher.report("layers", part, False, REPLACED)
    if not patcher.has_reported("layers"):
        for module, label in fused.items():
            patcher.report("layers", module, True, f"fused where a backend has them: {label}")
    patcher.report_absence("layers", _OFF if patcher.options(patcher.root).fuse_layers is False else _UNKNOWN)


def _is_our_own(patcher: Patcher, module: nn.Module) -> bool:
    return any(type(it).__module__.startswith("optimum.attune.") for it in (module, *patcher.ancestors(module)))


def _in_verified_family(patcher: Patcher, module: nn.Module) -> bool:
    """One operation rounds otherwise than eight, and a model that gains nothing else keeps its bits."""
    return any(family_of(it).token_wise for it in patcher.ancestors(module))
