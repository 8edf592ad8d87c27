"""The recurrences on each backend, against float64 on the CPU."""

import torch

from optimum.attune import ops
from tests.matrix.cells import on_cells, operation_cells
from tests.matrix.crossing import on_device
from tests.ops.recurrences.cases import Case
from tests.ops.recurrences.oracle import assert_conforms

FEATURES = {
    "state": {},
    "extreme decays": {"gates": "2% at -inf"},
    "packed": {"packed": (3, 0, 70, 5)},
    "one token": {"length": 1, "loss": ()},
    "parallel keys": {"parallel_keys": True, "gates": "weak"},
    "padded": {"padding": ("left", "holes")},
}


@on_cells([cell for cell in operation_cells() if cell.subject in ("wkv4", "wkv6", "gsa", "gated_delta_rule")])
def test_recurrence(cell, device):
    case = Case(cell.subject, key_dim=64, float32_gates=True, **FEATURES[cell.feature])
    call = case.build("cpu", getattr(torch, cell.dtype))
    assert_conforms(on_device(getattr(ops, cell.subject), device, cell.backend), call)
