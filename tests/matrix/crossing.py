"""Runs an operation on a device, for an oracle that works on the CPU: not every device has float64."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def on_device(operation, device, backend):
    """The operation, taking and returning CPU tensors. Gradients cross too."""

    def run(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
        given = [(x, x._version) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        results = operation(*args, **kwargs, backend=backend)
        assert all(x._version == version for x, version in given), "an argument was written in place"
        assert all(x is None or x.device.type == device.type for x in tree_leaves(results))
        return tree_map_only(torch.Tensor, lambda x: x.cpu(), results)

    return run
