"""Ends a lazy device's graph before each forward pass and after each backward pass.

The optimizer's step then falls between two ends, and no graph grows from one training step into the next.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ... import _compat
from ..._pickles import stored_as
from ...backends import devices
from ..state import Wrapper


@stored_as("graph ends")
def between_graph_ends(forward: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not devices.defers_work(module.device):
        return forward(module, *args, **kwargs)
    devices.submit_work(module.device)
    output = forward(module, *args, **kwargs)
    if results := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(results, _submit_after_backward, mode="any")
    return output


def between_graphs(x: Tensor) -> Tensor:
    """Ends the graph here, in both passes, so that a new length on one side compiles nothing on the other."""
    devices.submit_work(x.device)
    if x.requires_grad and devices.defers_work(x.device):
        x.register_hook(_submit)
    return x


def _submit(gradient: Tensor | None) -> None:
    if gradient is not None:
        devices.submit_work(gradient.device)


def _submit_after_backward(gradient: Any) -> None:
    _compat.after_backward(functools.partial(devices.submit_work, gradient.device))
