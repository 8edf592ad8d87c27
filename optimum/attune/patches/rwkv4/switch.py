"""Decides which RWKV-4 models are understood, and replaces their methods."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers.models.rwkv import modeling_rwkv as stock

from ..binding import Methods, assign, bind, is_bound, is_stock, unbind
from ..report import Entry
from . import causal_lm, layers
from .layers import BACKEND
from .model import model_forward
from .rescaling import forget_outcome, restore_weights

_NAME = "rwkv4"
_METHODS: dict[type, Methods] = {
    stock.RwkvModel: {"forward": model_forward},
    stock.RwkvBlock: {"forward": layers.block_forward},
    stock.RwkvSelfAttention: {"forward": layers.attention_forward},
    stock.RwkvFeedForward: {"forward": layers.feed_forward_forward},
    stock.RwkvForCausalLM: {
        "forward": causal_lm.causal_lm_forward,
        "_expand_inputs_for_generation": causal_lm.expand_inputs,
        "_get_logits_processor": causal_lm.logits_processors,
        "_reorder_cache": causal_lm.reorder_state,
        "_update_model_kwargs_for_generation": causal_lm.update_inputs,
    },
}
# No longer called once patched, so a change to them would be lost.
_BYPASSED = ("extract_key_value", "_rescale_layers")


def switch_rwkv4(root: nn.Module, backend: str | None, rollback: ExitStack) -> list[Entry]:
    """Patch every `RwkvModel` in `root`, each one wholly or not at all. `backend=None` keeps an earlier choice."""
    modules = dict(root.named_modules())
    entries = []
    objections: dict[nn.Module, str | None] = {}
    for path, model in modules.items():
        if isinstance(model, stock.RwkvModel):
            objection = None if hasattr(model, BACKEND) else _objection(model)
            objections.update(dict.fromkeys(model.modules(), objection))
            entries.append(_entry(path, model, objection is None, objection or _switch(model, backend, rollback)))
    for path, module in modules.items():
        if isinstance(module, stock.RwkvForCausalLM) and hasattr(module.rwkv, BACKEND):
            entries.append(_switch_causal_lm(path, module, rollback))
        elif {"time_decay", "time_first"} <= module._parameters.keys():
            objection = objections.get(module, "is not part of transformers' own RwkvModel")
            entries.append(_entry(path, module, objection is None, objection or _runs_on(module)))
    order = {path: index for index, path in enumerate(modules)}
    return sorted(entries, key=lambda entry: order[entry.path])


def restore_rwkv4(root: nn.Module) -> None:
    """A model goes back as a whole, so a block or layer by itself is left as it is."""
    for outer in root.modules():
        if isinstance(outer, stock.RwkvForCausalLM):
            unbind(outer, _METHODS[stock.RwkvForCausalLM])
        elif isinstance(outer, stock.RwkvModel):
            forget_outcome(outer)
            for module, methods in _parts(outer):
                unbind(module, methods)
                vars(module).pop(BACKEND, None)


def _switch(model: stock.RwkvModel, backend: str | None, rollback: ExitStack) -> str:
    backend = getattr(model, BACKEND, None) if backend is None else backend
    for module, methods in _parts(model):
        bind(module, methods, rollback)
        if isinstance(module, (stock.RwkvModel, stock.RwkvSelfAttention)):
            assign(module, BACKEND, backend, rollback)
    done = "skips padding, and writes into neither a state nor a weight"
    outcome = restore_weights(model, rollback)
    return done if outcome is None else f"{done}; {outcome}"


def _switch_causal_lm(path: str, model: stock.RwkvForCausalLM, rollback: ExitStack) -> Entry:
    methods = _METHODS[stock.RwkvForCausalLM]
    objection = None if _has_our_forward(model) else _difference(model, stock.RwkvForCausalLM)
    # A subclass keeps the methods that it defines, and is still given the others.
    inherited = {name: function for name, function in methods.items() if _is_inherited(model, name)}
    bind(model, {name: ours for name, ours in inherited.items() if name != "forward" or not objection}, rollback)
    if objection:
        return _entry(path, model, False, f"{objection}, so padding is skipped only if it hands the mask to `rwkv`")
    return _entry(path, model, True, "hands attention_mask on, and its state follows the beams")


def _has_our_forward(model: nn.Module) -> bool:
    """Whether `forward` is the patch's, perhaps under wrappers such as mixed precision's or torch.compile's."""
    method: Any = model.forward
    while getattr(method, "__func__", method) is not causal_lm.causal_lm_forward:
        if (method := getattr(method, "__wrapped__", None)) is None:
            return False
    return True


def _is_inherited(model: nn.Module, name: str) -> bool:
    own, base = (inspect.getattr_static(kind, name, None) for kind in (type(model), stock.RwkvForCausalLM))
    return own is base


def _parts(model: stock.RwkvModel) -> Iterator[tuple[nn.Module, Methods]]:
    for module in model.modules():
        yield from ((module, methods) for kind, methods in _METHODS.items() if isinstance(module, kind))


def _objection(model: stock.RwkvModel) -> str | None:
    """Why the model must stay as it is."""
    expected: list[tuple[Any, type]] = [(model, stock.RwkvModel)]
    for block in model.blocks:
        expected += [
            (block, stock.RwkvBlock),
            (getattr(block, "attention", None), stock.RwkvSelfAttention),
            (getattr(block, "feed_forward", None), stock.RwkvFeedForward),
        ]
    return next(filter(None, (_difference(module, kind) for module, kind in expected)), None)


def _difference(module: nn.Module, kind: type) -> str | None:
    """How `module` differs from transformers' class `kind` as this patch knows it."""
    owner = type(module).__name__
    if not isinstance(module, kind):
        return f"{owner} stands in place of {kind.__name__}"
    ours = _METHODS[kind]["forward"]
    for name in ("forward", *(name for name in _BYPASSED if hasattr(kind, name))):
        if not _is_from_transformers(getattr(type(module), name)):
            return f"{owner}.{name} is not transformers' own"
        if not (is_stock(module, name) or is_bound(module, name, ours)):
            return f"{owner}.{name} was replaced or wrapped before patching"
    if list(inspect.signature(type(module).forward).parameters) != list(inspect.signature(ours).parameters):
        return f"{owner}.forward takes other arguments in this version of transformers"
    shift = getattr(module, "time_shift", None)
    if shift is not None and (type(shift), getattr(shift, "padding", None)) != (nn.ZeroPad2d, (0, 0, 1, -1)):
        return f"{owner}.time_shift is not a shift by one token"
    return None


def _is_from_transformers(function: Any) -> bool:
    """Whether it is defined in transformers' RWKV file, under no decorators but transformers' own."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    if home.startswith("transformers.") and hasattr(function, "__wrapped__"):
        return _is_from_transformers(function.__wrapped__)
    return home == stock.__name__


def _runs_on(layer: nn.Module) -> str:
    backend = getattr(layer, BACKEND, None)
    return "runs on " + ("the fastest backend for each call" if backend is None else f"backend {backend!r}")


def _entry(path: str, module: nn.Module, applied: bool, detail: str) -> Entry:
    return Entry(_NAME, path, applied, f"{type(module).__name__}: {detail}")
