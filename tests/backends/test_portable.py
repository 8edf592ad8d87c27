"""What is particular to the portable backend: it asks as little of a device as it can."""

import pytest
import torch

from optimum.attune import ops
from optimum.attune.backends import portable
from optimum.attune.backends.portable.dropout import DropoutMask
from tests.backends.work import Outputs, largest_temporary, problem_of, run_kernels
from tests.ops.attention_cases import EVERYTHING, Case
from tests.ops.targets import Target
from tests.ops.test_attention_dropout import assert_rate
from tests.ops.test_attention_properties import assert_random_cases_conform


def test_random_calls_in_many_strips(monkeypatch):
    monkeypatch.setattr(portable, "MAX_ROWS", 11)
    assert_random_cases_conform(Target("portable", "cpu"), range(4000, 4150))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_needs_no_values_and_no_float64(dtype):
    """Meta tensors have no values, so a host read or a shape that depends on data would raise."""
    arguments, d_out = Case(**EVERYTHING, packed=(300, 0, 41), padding=("holes",)).build("meta", dtype)
    with Outputs() as outputs:
        out, _, *gradients = run_kernels("portable", problem_of(arguments, dropout=0.1), d_out)
    assert [x.shape for x in (out, *gradients)] == [arguments[name].shape for name in ("q", "q", "k", "v", "bias")]
    assert torch.float64 not in {dtype for dtype, _ in outputs.seen}


def test_it_is_chosen_for_a_device_that_nothing_else_knows():
    q = torch.empty(1, 4, 2, 8, device="meta")
    assert ops.attention(q, q, q).shape == q.shape


def test_temporaries_grow_linearly():
    def largest(length):
        case = Case(**EVERYTHING | {"bias": "1h1k", "window": None}, packed=(length,), padding=("holes",))
        arguments, d_out = case.build("meta", torch.float32)
        return largest_temporary("portable", problem_of(arguments, dropout=0.1), d_out)

    assert largest(1024) <= 2 * largest(512)


def test_no_row_or_key_has_a_lopsided_or_repeated_dropout_mask():
    arguments, _ = Case(q_len=1024, heads=1).build("cpu", torch.float32)
    kept = DropoutMask(problem_of(arguments, dropout=0.5)).kept(*[slice(None)] * 4)[0, 0]
    assert_rate(kept, 0.5, "kept")
    for signs in (2.0 * kept - 1, 2.0 * kept.T - 1):
        # In standard deviations, which a million pairs of fair rows keep under about 5.
        assert signs.sum(dim=1).abs().max() / 32 < 5
        assert (signs @ signs.T).fill_diagonal_(0).abs().max() / 32 < 6
