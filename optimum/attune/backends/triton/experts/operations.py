"""The experts' kernels: called directly, or as `torch.library` operations where something looks on."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ...kernels.observers import unobserved


def _empty_activation(hidden: Tensor, shares: Tensor, activation: str, gated: bool) -> Tensor:
    return hidden.new_empty(len(hidden), hidden.shape[1] // (1 + gated))


_ACTIVATION = "str activation, bool gated"
# Each launcher's file, its schema, and its results' shapes.
_OPERATIONS: dict[str, tuple[str, str, Any]] = {
    "grouped_product": (
        "products",
        "(Tensor x, Tensor weights, Tensor ends) -> Tensor",
        lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[2]),
    ),
    "grouped_outer": (
        "products",
        "(Tensor left, Tensor right, Tensor ends) -> Tensor",
        lambda left, right, ends: left.new_empty(ends.shape[0], left.shape[1], right.shape[1]),
    ),
    "combine": (
        "rows",
        "(Tensor results, Tensor rows, Tensor ends, ScalarType dtype) -> Tensor",
        lambda results, rows, ends, dtype: results.new_empty(rows.shape[0], results.shape[1], dtype=dtype),
    ),
    "activate": ("rows", f"(Tensor hidden, Tensor shares, {_ACTIVATION}) -> Tensor", _empty_activation),
    "activate_backward": (
        "rows",
        f"(Tensor hidden, Tensor shares, Tensor d_out, {_ACTIVATION}) -> (Tensor, Tensor)",
        lambda hidden, shares, *rest: (
            hidden.new_empty(hidden.shape),
            shares.new_empty(shares.shape, dtype=torch.float32),
        ),
    ),
}


@functools.cache
def _launcher(name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{_OPERATIONS[name][0]}"), name)


def run(name: str, *arguments: Any) -> Any:
    if unobserved(*arguments[:2]):
        return _launcher(name)(*arguments)
    return getattr(torch.ops.attune, f"experts_{name}")(*arguments)


for _name, (_, _schema, _shapes) in _OPERATIONS.items():
    torch.library.define(f"attune::experts_{_name}", _schema)
    torch.library.impl(
        f"attune::experts_{_name}", "default", lambda *arguments, name=_name: _launcher(name)(*arguments)
    )
    torch.library.register_fake(f"attune::experts_{_name}", _shapes)
