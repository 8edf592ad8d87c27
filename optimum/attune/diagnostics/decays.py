"""Finds a decay that reaches a recurrence as anything but a logarithm.

It is read from the caller's frame while a check runs, since the operations themselves look only at CPU tensors.
"""

import torch
from torch import Tensor

from .. import ops
from ..backends.base import OPERATIONS, RecurrentOperation
from .faults import Fault
from .sites import Sites, frames_in_module
from .tracing import Operation

_ARGUMENTS = {
    getattr(ops, name).__code__: it.decay[1]
    for name, it in OPERATIONS.items()
    if isinstance(it, RecurrentOperation) and it.decay and hasattr(ops, name)
}


class Decays:
    """An observer of a `Trace`."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._latest: Tensor | None = None
        self.faults: list[Fault] = []

    def before(self, operation: Operation) -> None:
        for frame in frames_in_module():
            if name := _ARGUMENTS.get(frame.f_code):
                decay = frame.f_locals[name]
                if decay is not self._latest and isinstance(decay, Tensor) and decay.numel():
                    self._latest = decay
                    self._inspect(operation, f"ops.{frame.f_code.co_name}", name, decay)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        pass

    def _inspect(self, operation: Operation, function: str, name: str, decay: Tensor) -> None:
        low, high = (bound.item() for bound in torch.aminmax(decay.detach()))
        if not high > 0:
            return
        cause = f"`{name}` must be the logarithm of the decay, at most 0, but lies from {low:.4g} to {high:.4g}. "
        if low >= 0 and high <= 1:
            cause += "That looks like the factor itself, and makes the state grow instead of fade."
            remedy = "Pass the factor's logarithm, as in `logsigmoid(x)` for `sigmoid(x)`."
        else:
            cause += "A positive value makes the state grow instead of fade."
            remedy = "Pass a value that cannot be positive, such as `-exp(x)` or `logsigmoid(x)`."
        finding = self._sites.finding(operation.site, kind="decay", subject=function, cause=cause, remedy=remedy)
        self.faults.append(Fault(finding))
