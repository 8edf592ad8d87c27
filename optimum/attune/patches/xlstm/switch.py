"""Decides which xLSTM models are understood, and replaces their `forward`."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from ..report import Entry
from ..wrapping import Wrapper, can_wrap, is_wrapped, unwrap, wrap

_HOME = "transformers.models.xlstm.modeling_xlstm"
_SIGNATURES = [
    ["self", "input_ids", "inputs_embeds", cache, "use_cache", "kwargs"] for cache in ("cache", "cache_params")
]
_DONE = "its cache moves on to new tensors, so backward finds the state that it saved"


def switch_xlstm(root: nn.Module, rollback: ExitStack) -> list[Entry]:
    entries = []
    for path, model in _models(root):
        objection = None if is_wrapped(model, _wrapper()) else _objection(model)
        if objection is None:
            wrap(model, _wrapper(), rollback)
        entries.append(Entry("xlstm", path, objection is None, f"{type(model).__name__}: {objection or _DONE}"))
    return entries


def restore_xlstm(root: nn.Module) -> None:
    for _, model in _models(root):
        unwrap(model, _wrapper())


def _models(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if stock := sys.modules.get(_HOME):
        yield from ((path, module) for path, module in root.named_modules() if isinstance(module, stock.xLSTMModel))


def _wrapper() -> Wrapper:
    """Imported late: transformers' xLSTM file loads the `xlstm` package where that is installed."""
    from .forward import xlstm_forward

    return xlstm_forward


def _objection(model: nn.Module) -> str | None:
    forward = type(model).forward
    if getattr(inspect.unwrap(forward), "__globals__", {}).get("__name__") != _HOME:
        return "its class's forward is not transformers' own"
    if list(inspect.signature(forward).parameters) not in _SIGNATURES:
        return "its forward takes other arguments in this version of transformers"
    return None if can_wrap(model) else "its forward is already replaced"
