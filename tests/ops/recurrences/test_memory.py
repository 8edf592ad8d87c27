"""What is kept for the backward pass."""

import pytest
import torch

from optimum.attune.benchmarking import count_budget
from tests.ops.recurrences.cases import Case, each_operation, on_quick_targets
from tests.ops.recurrences.oracle import differentiable, map_floats


def saved_over_inputs(target, case, dtype):
    arguments = map_floats(torch.Tensor.requires_grad_, case.build(target.device, dtype).arguments)
    with count_budget() as budget:
        results = getattr(target, case.operation)(**arguments)
    assert results[0].requires_grad
    return budget.total.saved_bytes / sum(x.nbytes for x in differentiable(case.operation, arguments).values())


@on_quick_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [300, 1024, 4096])
def test_wkv4_keeps_its_inputs_and_at_most_a_quarter_more(target, dtype, length):
    assert 0.9 <= saved_over_inputs(target, Case("wkv4", length=length), dtype) <= 1.25


@on_quick_targets
@each_operation
def test_memory_is_linear_in_the_length(target, operation):
    short, long = (saved_over_inputs(target, Case(operation, batch=1, length=n), torch.float32) for n in (256, 2560))
    assert 0.9 <= long <= 1.2 * short
