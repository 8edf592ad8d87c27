"""What is particular to the portable recurrences: static shapes, few operations and linear memory."""

import pytest
import torch

from optimum.attune.backends.kernels.recurrence import Recurrence
from optimum.attune.backends.kernels.table import kernels_of
from optimum.attune.backends.portable import recurrences
from tests.backends.work import Outputs
from tests.ops.recurrences.cases import Case, each_operation
from tests.ops.recurrences.oracle import check, parts_of
from tests.ops.targets import Target


def outputs_of(case, device="cpu", dtype=torch.float32):
    """The dtype and size of everything that the two kernels make."""
    arguments = case.build(device, dtype).arguments
    inputs, state = tuple(x for name, x in arguments.items() if len(name) == 1), parts_of(arguments["initial_state"])
    masks = arguments.get("key_mask"), arguments.get("cu_seqlens")
    call, kernels = (
        Recurrence(case.operation, inputs, state, *masks, 0.5, True, True),
        kernels_of("portable", case.operation),
    )
    with Outputs() as outputs:
        out, final, kept = kernels.forward(call)
        gradients = kernels.backward(call, kept, out, final)
    assert [x.shape for x in gradients] == [x.shape for x in inputs + state]
    return outputs.seen


@each_operation
@pytest.mark.parametrize("shape", [{"packed": (20, 0, 3)}, {"length": 1}], ids=str)
def test_it_needs_no_values_and_no_float64(operation, shape):
    """Meta tensors have no values, so a host read or a shape that depends on data would raise."""
    assert torch.float64 not in {dtype for dtype, _ in outputs_of(Case(operation, **shape), "meta", torch.bfloat16)}


@each_operation
def test_the_boundaries_change_no_shape(operation):
    assert outputs_of(Case(operation, packed=(0, 0, 200))) == outputs_of(Case(operation, packed=(65, 70, 65)))


@each_operation
@pytest.mark.parametrize("packed", [False, True])
def test_operations_grow_with_the_logarithm_of_the_length_and_memory_linearly(operation, packed):
    shapes = [{"packed": (length, 0)} if packed else {"length": length} for length in (256, 1024, 4096)]
    short, middle, long = (outputs_of(Case(operation, heads=1, **shape)) for shape in shapes)
    assert len(long) - len(middle) <= 1.5 * (len(middle) - len(short))  # A loop over chunks would give 4.
    assert max(size for _, size in long) <= 4 * max(size for _, size in middle)


@each_operation
@pytest.mark.parametrize("shape", [{"packed": (70, 0, 5)}, {"state": False, "final": False}], ids=str)
def test_heads_in_several_strips(operation, shape, monkeypatch):
    case = Case(operation, heads=5, channels=5, **shape)
    whole = len(outputs_of(Case(operation, heads=5, channels=5)))
    monkeypatch.setattr(recurrences, "STRIP_ELEMENTS", 2000 if operation == "wkv4" else 60_000)
    assert len(outputs_of(Case(operation, heads=5, channels=5))) > 1.5 * whole
    check(Target("portable", "cpu"), case)
