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
        if x is None and name in ("residual", "up", "down"):
            continue
        check_tensor(name, x, FLOAT_DTYPES, device)
        assert x is not None
        if dtype is None or x.dtype == torch.float64:
            device, dtype = x.device, x.dtype
    assert dtype is not None
    return dtype


def backend_for(operation: str, x: Tensor, dtype: torch.dtype, name: str | None) -> Any:
    width = operator.index(x.shape[-1])  # It chooses the kernel, so torch.compile must not treat it as a symbol.
    chosen = registry.select((operation, x.device, dtype, width, width), ("transformed",) * is_transformed(), name)
    return chosen if x.numel() else registry.REFERENCE  # Empty results must stay in the autograd graph.


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
