"""Whether a model's delta layers let it take a packed row."""

from typing import Any

import torch
from torch import nn

from ..methods import is_ours, slot_of
from ..snapshot import remembered
from ..state import STATE, state_of
from .forward import PLAN, watched_parts
from .projections import PROJECTIONS
from .recognition import is_candidate, plan_or_reason

_INPUTS = frozenset(name for it in PROJECTIONS.values() for name in it.inputs)
REASON = "delta layers"  # the setting that holds `unpatched_reason` for torch.compile


def delta_layers(base: nn.Module) -> list[Any]:
    return list(filter(is_candidate, base.modules()))


def unpatched_reason(base: nn.Module) -> str | None:
    """Why one of them could not be told where the sequences lie."""
    for layer in delta_layers(base):
        state, plan = state_of(layer), plan_or_reason(layer)
        if isinstance(plan, str) or state is None or PLAN not in state.settings:
            return f"{type(layer).__name__} runs its own code: {plan if isinstance(plan, str) else 'it is not patched'}"
    return None


def sequences_reason(base: nn.Module) -> str | None:
    """`unpatched_reason` for a call, quickly."""
    if torch.compiler.is_compiling():
        return getattr(base, STATE).settings.get(REASON, "it is not patched")
    return remembered(base, _reason_now, _parts)


def _reason_now(base: nn.Module) -> str | None:
    changed = next((it for it in delta_layers(base) if not is_ours(vars(it).get(slot_of(it, "forward")))), None)
    reason = None if changed is None else f"{type(changed).__name__} runs its own code: its forward was changed"
    return unpatched_reason(base) or reason


def _parts(base: nn.Module) -> list[nn.Module]:
    around = [it for it in base.modules() if isinstance(it, nn.ModuleList) or any(map(is_candidate, it.children()))]
    return around + [it for layer in delta_layers(base) for it in (layer, *watched_parts(layer))]


def bias_reason(base: nn.Module) -> str | None:
    """A padded token is zeroed before the projections, so their bias would be written to the state."""
    names = (name for layer in delta_layers(base) for name, _ in layer.named_parameters())
    is_biased = any(name.endswith(".bias") and name.partition(".")[0] in _INPUTS for name in names)
    return "its delta layers' projections have a bias, through which padding reaches real tokens" if is_biased else None
