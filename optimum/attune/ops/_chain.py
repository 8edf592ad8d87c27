"""A run of a layer's small operations and linear layers, for a backend that can train it as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import registry
from ..backends.base import Callee, Chain, Passes, Step

__all__ = ["Callee", "Chain", "Passes", "Step", "chain_backend"]

_PLAIN = (Tensor, torch.nn.Parameter)


def chain_backend(request: str | None, chain: Chain, tensors: Sequence[Any], method: str = "chain") -> Any:
    """The backend whose `method` takes these inputs, or None. `request` is the backend that was asked for."""
    x = tensors[0]
    if type(x) not in _PLAIN or not x.numel():
        return None
    device = x.device
    for it in tensors:
        if it is not None and (type(it) not in _PLAIN or it.dtype not in _DTYPES or it.device != device):
            return None
    name = registry.name_if_any((method, device, x.dtype, chain.width, chain.width), (), request)
    return None if name is None else registry.named(name)


_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
