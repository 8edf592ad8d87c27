"""Ends a lazy device's graph before each forward pass and after each backward pass.

The optimizer's step then falls between two ends, and no graph grows from one training step into the next.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...backends import devices


def install(module: nn.Module) -> bool:
    """Whether the hooks were new."""
    if _before_forward in module._forward_pre_hooks.values():
        return False
    module.register_forward_pre_hook(_before_forward)
    module.register_forward_hook(_after_forward)
    return True


def uninstall(module: nn.Module) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_before_forward, _after_forward)]:
            del hooks[key]


def _before_forward(module: Any, args: Any) -> None:
    if not torch.compiler.is_compiling():
        devices.submit_work(module.device)


def _after_forward(module: Any, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not devices.defers_work(module.device):
        return
    if results := [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(results, _submit_after_backward, mode="any")


def _submit_after_backward(gradient: Any) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(devices.submit_work, gradient.device))
