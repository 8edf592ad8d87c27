"""Replays `generate`'s decoding step as a graph.

It is applied only on a machine with a device that can replay one, and acts only while the model is on that device.
"""

from contextlib import ExitStack

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...runtime import graphs
from ..binding import assign, bind, is_bound, is_stock, unbind
from ..report import Entry
from .families import objection
from .loop import generate
from .recordings import SHELF, Shelf

_METHODS = {"generate": generate}


def switch_decoding(model: nn.Module, wanted: bool | None, rollback: ExitStack) -> list[Entry]:
    """`wanted=None` keeps an earlier choice. False also frees what was recorded."""
    if not graphs.some_device_may_replay():
        return []
    entries = []
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin):
            reason = _switch(module, wanted, rollback)
            detail = reason or "on cuda, generate replays its decoding step as a graph"
            entries.append(Entry("decoding", path, reason is None, f"{type(module).__name__}: {detail}"))
    return entries


def restore_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if SHELF in vars(module):
            del vars(module)[SHELF]
            unbind(module, _METHODS)


def _switch(model: nn.Module, wanted: bool | None, rollback: ExitStack) -> str | None:
    """Why the model keeps the ordinary loop, if it does."""
    if wanted is False or (wanted is None and vars(model).get(SHELF, True) is None):
        assign(model, SHELF, None, rollback)
        return "graph_decoding is off"
    if not is_stock(model, "generate") and not is_bound(model, "generate", generate):
        return "its generate is already replaced"
    if reason := objection(model):
        return reason
    if vars(model).get(SHELF) is None:
        assign(model, SHELF, Shelf(), rollback)
    bind(model, _METHODS, rollback)
    return None
