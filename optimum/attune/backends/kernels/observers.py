"""When kernels may be called without going through torch's dispatcher."""

import torch
from torch import Tensor

from ..._compat import get_tracing_state, len_torch_dispatch_stack


def unobserved(*tensors: Tensor) -> bool:
    """Whether no compiler, tracer, dispatch mode or tensor subclass needs to see the call as an operation.

    If so the kernels are called directly: two trips through the dispatcher cost as much as a small attention.
    """
    if torch.compiler.is_compiling() or len_torch_dispatch_stack() or get_tracing_state():
        return False
    return all([type(x) in _PLAIN and not x.is_meta for x in tensors])  # noqa: C419  (a generator is slower)


_PLAIN = (Tensor, torch.nn.Parameter)
