"""Routes transformers' attention interface to `ops.attention`."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ... import _compat
from ...families import family_of
from ..configs import NAME, configs_in, restore_configs, switch_configs
from ..patcher import Patcher
from .eager import calls_interface, eager_difference
from .forward import STOCK
from .names import register_names

__all__ = ["register_names", "switch_attention"]

_REPLACEABLE = (None, "eager", "sdpa", "flex_attention")
_NO_INTERFACE = "does not use transformers' attention interface"


def switch_attention(patcher: Patcher) -> None:
    """Give the registry every layer that it can serve."""
    links = restore_configs(patcher.root, patcher.earlier_states.values())
    candidates = [module for module in patcher.modules.values() if calls_interface(module)]
    around = {it for module in candidates for it in patcher.ancestors(module)}
    layers: list[Any] = [module for module in candidates if module not in around]
    # One layer that must stay on stock attention keeps those that share its config there too.
    reasons: dict[int, str] = {}
    for layer in layers:
        if reason := _unsupported_reason(layer):
            reasons.setdefault(id(layer.config), reason)
    served = [layer for layer in layers if id(layer.config) not in reasons]

    # The modules around a layer build its mask, so their configs switch with its own.
    holders = {it: None for layer in served for it in (layer, *patcher.ancestors(layer))}
    for holder in holders:
        if isinstance(config := vars(holder).get("config"), PreTrainedConfig):
            patcher.state(holder).settings[STOCK] = _compat.implementation_of(config) or "eager"
    details = {layer: reasons.get(id(layer.config)) for layer in layers}
    configs = (config for holder in holders for config in configs_in(holder).values())
    switch_configs(patcher, (it for it in configs if id(it) not in reasons and not _config_reason(it)), links)

    details |= dict.fromkeys(_other_attention(patcher, around, set(layers)), _NO_INTERFACE)
    for module in patcher.modules.values():
        if module in details:
            patcher.report("attention", module, not details[module], details[module] or patcher.runs_on(module))
    patcher.report_absence("attention", _NO_INTERFACE)


def _config_reason(config: PreTrainedConfig) -> str | None:
    if (stock := _compat.implementation_of(config)) not in (*_REPLACEABLE, NAME):
        return f"was loaded with attn_implementation={stock!r}, which is kept"
    return "its config asks for attention weights on every call" if config.output_attentions else None


def _unsupported_reason(layer: Any) -> str | None:
    family = family_of(layer)
    if type(layer).__name__ in family.block_sparse:
        return "block-sparse attention builds its mask only for eager and sdpa"
    if (reason := _config_reason(layer.config)) or _compat.implementation_of(layer.config) not in (None, "eager"):
        return reason
    if family.pools_padding:
        return "it pools padded positions with real ones, and eager attention gives them other values"
    return eager_difference(layer)


def _other_attention(patcher: Patcher, around: set[nn.Module], layers: set[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that are attention by their name, but have no part in the interface."""
    covered = set(layers)
    for module in patcher.modules.values():
        if module not in covered and not covered.isdisjoint(patcher.ancestors(module)):
            continue
        if "Attention" in type(module).__name__ and module not in around and module not in layers:
            covered.add(module)
            yield module
