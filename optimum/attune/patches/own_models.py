"""RWKV-6 and GSA call `ops` themselves. Patching them only ties them to a backend, and reports them."""

from contextlib import ExitStack

from torch import nn

from ..models.recurrent.layers import Recurrence
from .report import Entry


def tie_backend(model: nn.Module, backend: str | None, rollback: ExitStack) -> list[Entry]:
    """`backend=None` keeps an earlier choice."""
    entries = []
    for path, layer in model.named_modules():
        if isinstance(layer, Recurrence):
            if backend is not None:
                rollback.callback(setattr, layer, "backend", layer.backend)
                layer.backend = backend
            how = "the fastest backend for each call" if layer.backend is None else f"backend {layer.backend!r}"
            entries.append(Entry(layer.operation, path, True, f"{type(layer).__name__}: runs on {how}"))
    return entries


def release_backend(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, Recurrence):
            layer.backend = None
