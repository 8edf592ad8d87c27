"""Runs transformers' RWKV-4 through `ops.wkv4`, and keeps it from writing into states and weights."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.models.rwkv import modeling_rwkv as stock

from ..._pickles import stored_as
from ..foreign import is_library_code
from ..patcher import Patcher
from ..state import Wrapper
from . import causal_lm, layers
from .layers import RWKV4
from .model import model_forward
from .rescaling import restore_weights

_FORWARDS: dict[type, Callable[..., Any]] = {
    stock.RwkvModel: model_forward,
    stock.RwkvBlock: layers.block_forward,
    stock.RwkvSelfAttention: layers.attention_forward,
    stock.RwkvFeedForward: layers.feed_forward_forward,
    stock.RwkvForCausalLM: causal_lm.causal_lm_forward,
}
_GENERATION: dict[str, Wrapper] = {
    "_expand_inputs_for_generation": causal_lm.expand_inputs,
    "_get_logits_processor": causal_lm.logits_processors,
    "_reorder_cache": causal_lm.reorder_state,
    "_update_model_kwargs_for_generation": causal_lm.update_inputs,
}
# No longer called once patched, so a change to them would be lost.
_BYPASSED = ("extract_key_value", "_rescale_layers")


def switch_rwkv4(patcher: Patcher) -> None:
    """Each `RwkvModel` is patched wholly or not at all."""
    reasons: dict[nn.Module, str | None] = {}
    for model in patcher.each(stock.RwkvModel):
        reasons.update(dict.fromkeys(model.modules(), _unsupported_reason(patcher, model)))
    for module in patcher.modules.values():
        reason = reasons.get(module, "is not part of transformers' own RwkvModel")
        if isinstance(module, stock.RwkvModel):
            patcher.report(RWKV4, module, reason is None, reason or _switch(patcher, module))
        elif isinstance(module, stock.RwkvForCausalLM) and reasons.get(module.rwkv, "") is None:
            _switch_causal_lm(patcher, module)
        elif {"time_decay", "time_first"} <= set(module._parameters.keys()):
            patcher.report(RWKV4, module, reason is None, reason or patcher.runs_on(module))


@stored_as("rwkv4")
def _forward(forward: Wrapper, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A class that has been given another `forward` since keeps it."""
    return (_replacement(type(module)) or forward)(module, *args, **kwargs)


@torch.compiler.assume_constant_result
def _has_stock_forward(kind: Any) -> bool:
    return is_library_code(kind.forward)


def _replacement(kind: type) -> Callable[..., Any] | None:
    ours = (function for base, function in _FORWARDS.items() if issubclass(kind, base))
    return next(ours, None) if _has_stock_forward(kind) else None


def _switch(patcher: Patcher, model: stock.RwkvModel) -> str:
    for module in model.modules():
        if isinstance(module, tuple(_FORWARDS)):
            patcher.wrap(module, _forward)
    outcome = restore_weights(patcher, model) or patcher.earlier(model, RWKV4)
    patcher.state(model).settings[RWKV4] = outcome or ""
    done = "keeps padding out of its state, and writes into neither a state nor a weight"
    return f"{done}; {outcome}" if outcome else done


def _switch_causal_lm(patcher: Patcher, model: stock.RwkvForCausalLM) -> None:
    # A subclass keeps the methods that it defines, and is still given the others.
    for name, wrapper in _GENERATION.items():
        own, base = (inspect.getattr_static(kind, name, None) for kind in (type(model), stock.RwkvForCausalLM))
        if own is base and patcher.can_wrap(model, name):
            patcher.wrap(model, wrapper, name)
    if reason := _difference(patcher, model, stock.RwkvForCausalLM):
        patcher.report(RWKV4, model, False, f"{reason}, so padding is skipped only if it hands the mask to `rwkv`")
    else:
        patcher.wrap(model, _forward)
        patcher.state(model).settings[RWKV4] = ""
        patcher.report(RWKV4, model, True, "hands attention_mask on, and its state follows the beams")


def _unsupported_reason(patcher: Patcher, model: stock.RwkvModel) -> str | None:
    expected: list[tuple[Any, type]] = [(model, stock.RwkvModel)]
    for block in model.blocks:
        expected += [
            (block, stock.RwkvBlock),
            (getattr(block, "attention", None), stock.RwkvSelfAttention),
            (getattr(block, "feed_forward", None), stock.RwkvFeedForward),
        ]
    return next(filter(None, (_difference(patcher, module, kind) for module, kind in expected)), None)


def _difference(patcher: Patcher, module: nn.Module, kind: type) -> str | None:
    """How `module` differs from transformers' class `kind` as this patch knows it."""
    owner = type(module).__name__
    if not isinstance(module, kind):
        return f"{owner} stands in place of {kind.__name__}"
    for name in ("forward", *(name for name in _BYPASSED if hasattr(kind, name))):
        if not is_library_code(getattr(type(module), name)):
            return f"{owner}.{name} is not transformers' own"
        if not patcher.can_wrap(module, name):
            return f"{owner}.{name} was replaced or wrapped before patching"
    if list(inspect.signature(type(module).forward).parameters) != list(inspect.signature(_FORWARDS[kind]).parameters):
        return f"{owner}.forward takes other arguments in this version of transformers"
    shift = getattr(module, "time_shift", None)
    if shift is not None and (type(shift), getattr(shift, "padding", None)) != (nn.ZeroPad2d, (0, 0, 1, -1)):
        return f"{owner}.time_shift is not a shift by one token"
    return None
