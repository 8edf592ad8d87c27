"""What a layer of each recurrence asks of a Gaudi in eager mode, where each operation is dispatched alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune.backends import registry
from optimum.attune.backends.kernels.recurrence import Recurrence
from optimum.attune.backends.kernels.table import kernels_of
from optimum.attune.backends.portable import recurrences
from tests.ops.recurrences.cases import Case, each_gated_operation
from tests.ops.recurrences.oracle import assert_conforms, on_backend

TOKENS = (8, 2048)
SHAPES = {
    "wkv4": [(*TOKENS, 2048)] * 2 + [(2048,)] * 2,
    "wkv6": [(*TOKENS, 32, 64)] * 4 + [(32, 64)],
    "gsa": [(*TOKENS, 4, 512)] * 3 + [(*TOKENS, 4, 64)] * 2,
}


class Work(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.writes_into_views = 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operations += not op.is_view
        self.writes_into_views += op._schema.is_mutable and args[0]._is_view()
        return op(*args, **(kwargs or {}))


def work_of(backend, operation):
    """Of a forward and a backward pass, on tensors without values."""
    inputs = tuple(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in SHAPES[operation])
    call, kernels = Recurrence(operation, inputs, (), None, None, 1.0, False, True), kernels_of(backend, operation)
    with Work() as work:
        out, _, kept = kernels.forward(call)
        kernels.backward(call, kept, out, ())
    return work


# A fifth of what the first release took. Views are not counted.
@pytest.mark.parametrize(("operation", "budget"), [("wkv4", 6125 // 5), ("wkv6", 4524 // 5), ("gsa", 3226 // 5)])
def test_a_layer_takes_few_operations_and_writes_into_few_views(operation, budget):
    work = work_of("hpu", operation)
    assert work.operations <= budget
    assert work.writes_into_views <= 16


def assert_conforms_on_the_cpu(case, monkeypatch):
    """The kernels are plain PyTorch, so they need no simulator."""
    monkeypatch.setattr(registry, "select", lambda call, features, name: registry.named(name))
    assert_conforms(on_backend(case.operation, "hpu"), case.build("cpu", torch.float32))


@each_gated_operation
@pytest.mark.parametrize("gates", ["weak", "strong", "-inf", "-1e6 at 5", "any"])
def test_hard_gates(operation, gates, monkeypatch):
    assert_conforms_on_the_cpu(Case(operation, batch=1, gates=gates, value_dim=8, slots=8), monkeypatch)


@each_gated_operation
@pytest.mark.parametrize("shape", [{"packed": (1, 0, 1)}, {"length": 2}, {"length": 5, "heads": 3}], ids=str)
def test_short_chunks_and_several_strips(operation, shape, monkeypatch):
    monkeypatch.setattr(recurrences, "STRIP_ELEMENTS", 1)
    assert_conforms_on_the_cpu(Case(operation, **shape), monkeypatch)
