"""Finds the weights that a forward pass changed."""

import torch
from torch import Tensor

from .faults import Fault
from .sandbox import Journal
from .sites import Site, Sites
from .tracing import Operation, held_tensors, memory_of

_CAUSE = (
    "Running the model changes this weight. A checkpoint saved afterwards holds other values, "
    "and an optimizer or adapter no longer matches it."
)
_REMEDY = "Leave the weight alone: apply the change to a copy, or to the layer's input or output."


class Weights:
    """An observer of a `Trace`."""

    def __init__(self, sites: Sites, journal: Journal) -> None:
        self._sites = sites
        self._journal = journal
        self._weights = [
            (module, name, tensor.detach())
            for module, name, tensor in held_tensors(sites.model)
            if name in module._parameters
        ]
        self._shapes = {weight.shape for _, _, weight in self._weights}
        self._filled_at: dict[object, Site] = {}

    def before(self, operation: Operation) -> None:
        pass

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        # Assigning to `weight.data` is no operation, so any tensor of a weight's shape may be about to become one.
        for tensor in (*operation.written, *(result for result in results if result.shape in self._shapes)):
            self._filled_at.setdefault(memory_of(tensor), operation.site)

    def faults(self) -> list[Fault]:
        faults = []
        for module, name, before in self._weights:
            now = module._parameters.get(name)
            if now is None or (memory_of(now) == memory_of(before) and memory_of(now) not in self._filled_at):
                continue
            if _differs(now.detach(), self._journal.original(before)):
                site = self._filled_at.get(memory_of(now), Site())
                finding = self._sites.finding(
                    site._replace(module=module), kind="weight-changed", subject=name, cause=_CAUSE, remedy=_REMEDY
                )
                faults.append(Fault(finding, (type(site.module), site.file)))
        return faults


def _differs(now: Tensor, before: Tensor) -> bool:
    """A cast that keeps every value is no change."""
    if now.shape != before.shape:
        return True
    wide = torch.promote_types(now.dtype, before.dtype)
    return not torch.allclose(now.to("cpu", wide), before.to("cpu", wide), rtol=0, atol=0, equal_nan=True)
