"""Fused norms, rotary embeddings and activations, in each layer and part that gives their numbers."""

import inspect

from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from ...families import family_of
from ..calls import parameters_of
from ..patcher import REPLACED, Patcher
from .activation import activation_of
from .attention import MASK, TABLES
from .forward import fused_forward, gelu_forward, plan_of
from .lowering import lower
from .norm import NormPlan

_ROTARY = "rotary embedding"
_OFF = "fuse_layers is off"
_UNKNOWN = "none of its parts gives the numbers of a fused operation"


def fuse_layers(patcher: Patcher) -> None:
    """Parts are wrapped as well as their layer, which calls those that have hooks as modules."""
    fused: dict[nn.Module, frozenset[str]] = {}
    modules = [it for it in patcher.modules.values() if not _is_our_own(patcher, it) and not family_of(it).keeps_bits]
    for module in modules:
        if patcher.options(module).fuse_layers is False or not patcher.can_wrap(module):
            continue
        if found := _fused_parts(module):
            patcher.wrap(module, fused_forward)
            fused[module] = found
        elif type(module) is NewGELUActivation and _in_verified_family(patcher, module) and activation_of(module):
            patcher.wrap(module, gelu_forward)
            fused[module] = frozenset({"activation"})

    for layer in (it for it in modules if isinstance(it, GradientCheckpointingLayer)):
        options = patcher.options(layer)
        labels = sorted({label for part in layer.modules() for label in fused.get(part, ())})
        if not labels:
            reason = _OFF if options.fuse_layers is False else _UNKNOWN if patcher.can_wrap(layer) else REPLACED
            patcher.report("layers", layer, False, reason)
            continue
        where = "a backend" if options.backend is None else f"backend {options.backend!r}"
        patcher.report("layers", layer, True, f"fused where {where} has them: {', '.join(labels)}")
        for part in layer.modules():
            if not patcher.can_wrap(part) and (part is layer or _fused_parts(part)):
                patcher.report("layers", part, False, REPLACED)
    if not patcher.has_reported("layers"):
        for module, found in fused.items():
            patcher.report("layers", module, True, f"fused where a backend has them: {', '.join(sorted(found))}")
    patcher.report_absence("layers", _OFF if patcher.options(patcher.root).fuse_layers is False else _UNKNOWN)


def _fused_parts(module: nn.Module) -> frozenset[str]:
    """What is fused in a usual call of it; nothing if a wrapper would not pay."""
    if (plan := plan_of(module)) is None or type(plan) is NormPlan:
        return frozenset(() if plan is None or plan.is_torchs else {"norms"})
    parameters = inspect.signature(type(module).forward).parameters
    names = tuple(
        it
        for it in parameters_of(module)[1:]
        if it in (MASK, TABLES) or parameters[it].default is inspect.Parameter.empty
    )
    labels: frozenset[str] = frozenset()
    for width in _table_widths(module) if TABLES in names else [0]:
        program = lower(module, [Tensor, *(width if it == TABLES else Tensor for it in names)], names, True, False)
        if _ROTARY in (labels := labels if program is None else program.labels):
            break
    pays = isinstance(module, GradientCheckpointingLayer) or _ROTARY in labels or "gated activation" in labels
    return labels if pays or (names and "norms" in labels) else frozenset()


def _table_widths(module: nn.Module) -> list[int]:
    """Those that its rotary tables are likely to have. A call shows the real one."""
    found = (vars(it).get(name) for it in module.modules() for name in ("rotary_ndims", "head_dim"))
    return next(([width, width // 2] for width in found if type(width) is int), [0])


def _is_our_own(patcher: Patcher, module: nn.Module) -> bool:
    return any(type(it).__module__.startswith("optimum.attune.") for it in (module, *patcher.ancestors(module)))


def _in_verified_family(patcher: Patcher, module: nn.Module) -> bool:
    """One operation rounds otherwise than eight, and a model that gains nothing else keeps its bits."""
    return any(family_of(it).token_wise for it in patcher.ancestors(module))
