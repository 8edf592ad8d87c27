"""What the small parts of a transformer layer share: checking dtypes, and choosing a backend."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ._checks import FLOAT_DTYPES, check_tensor, is_transformed


def checked_dtype(**tensors: Tensor | None) -> torch.dtype:
    """The first tensor's, unless another is float64."""
    device = dtype = None
    for name, x in tensors.items():
        if x is None and name in ("residual", "bias", "up", "down"):
            continue
        check_tensor(name, x, FLOAT_DTYPES, device)
        assert x is not None
        if dtype is None or x.dtype == torch.float64:
            device, dtype = x.device, x.dtype
    assert dtype is not None
    return dtype


def check_norm_shapes(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    shape = x.shape
    for name, it in (("weight", weight), ("bias", bias)):
        if it is not None and (not shape or it.shape != shape[-1:]):
            raise ValueError(f"{name} must have the shape of x's last axis: x is {list(shape)}, got {list(it.shape)}")
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual must have the shape of x, {list(shape)}, got {list(residual.shape)}")


def backend_for(operation: str, x: Tensor, dtype: torch.dtype, name: str | None, features: tuple[str, ...] = ()) -> Any:
    width = operator.index(x.shape[-1])  # It chooses the kernel, so torch.compile must not treat it as a symbol.
    features += ("transformed",) * is_transformed()
    chosen = registry.select((operation, x.device, dtype, width, width), features, name)
    return chosen if x.numel() else registry.REFERENCE  # Empty results must stay in the autograd graph.


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
