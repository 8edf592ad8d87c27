"""RWKV-6 and GSA call `ops` themselves. Patching them only sets their options, and reports them."""

from typing import Any

from torch import nn

from ..models.recurrent.backbone import Backbone
from ..models.recurrent.layers import Recurrence
from .patcher import Patcher


def tie_own_models(patcher: Patcher) -> None:
    for layer in patcher.each(Recurrence):
        layer.backend = backend = patcher.asked.backend or layer.backend
        how = "the fastest backend for each call" if backend is None else f"backend {backend!r}"
        patcher.report(layer.operation, layer, True, f"runs on {how}")
    for backbone in patcher.each(Backbone):
        if patcher.asked.split_documents is not None:
            backbone.split_documents = patcher.asked.split_documents


def release_own_models(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if isinstance(module, Recurrence):
            module.backend = None
        elif isinstance(module, Backbone):
            vars(module).pop("split_documents", None)
