"""Runs a backend's kernels outside their `torch.library` operation, where a dispatch mode can watch each step."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimum.attune.backends.kernels.attention import AttentionProblem
from optimum.attune.backends.kernels.table import kernels_of


def problem_of(arguments, dropout=0.0):
    q = arguments["q"]
    seed = torch.randint(2**62, (1,), device=q.device) if dropout else None
    filled = {"seed": seed, "dropout": dropout, "scale": arguments["scale"] or q.shape[3] ** -0.5}
    return AttentionProblem(**dict.fromkeys(AttentionProblem._fields) | arguments | filled)


def run_kernels(name, problem, d_out):
    kernels = kernels_of(name, "attention")
    out, lse = kernels.forward(problem)
    return out, lse, *kernels.backward(problem, out, lse, d_out, problem.bias is not None)


class Outputs(TorchDispatchMode):
    """Records the dtype and the element count of every tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen += [(x.dtype, x.numel()) for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


def largest_temporary(name, problem, d_out):
    with Outputs() as outputs:
        run_kernels(name, problem, d_out)
    return max(elements for _, elements in outputs.seen)
