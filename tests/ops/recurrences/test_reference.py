"""The reference is the oracle of every other test, so it is held against independent statements of the maths."""

import math
from dataclasses import replace

import pytest
import torch

from optimum.attune import ops
from tests.ops.recurrences.cases import GATES, STATE_PARTS, Case, each_operation
from tests.ops.recurrences.closed_forms import closed_form
from tests.ops.recurrences.oracle import answer, assert_accurate, assert_conforms, evaluate, limits_for, on_backend

SMALL = {"length": 19, "channels": 6, "key_dim": 3, "value_dim": 5, "slots": 4}


def assert_matches_closed_form(case):
    call = case.build("cpu", torch.float64)
    assert_conforms(on_backend(case.operation, "reference"), call, answer(call, closed_form))


@each_operation
def test_any_gates(operation):
    for gates in GATES:
        assert_matches_closed_form(Case(operation, **SMALL, gates=gates))


@each_operation
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("packed", [(), (0, 3, 0, 5, 1)], ids=["batch", "packed"])
def test_states_and_packing(operation, state, packed):
    case = Case(operation, **SMALL, state=state, packed=packed)
    assert_matches_closed_form(case)
    if operation == "wkv4":
        assert_matches_closed_form(replace(case, padding=("holes",) if packed else ("left", "all"), large_keys=True))
    else:
        assert_matches_closed_form(replace(case, scale=-0.7, final=False))


@pytest.mark.parametrize("state", [False, True])
def test_wkv4_is_the_loop_of_transformers(state):
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    def stock(k, v, w, u, output_final_state, initial_state=None):
        out, final = rwkv_linear_attention_cpu((-w).log(), u, k, v, initial_state, output_final_state)
        return out, tuple(final)

    assert_conforms(stock, Case("wkv4", **SMALL, state=state).build("cpu", torch.float32))


def test_two_tokens_by_hand():
    def tokens(*values):
        return torch.tensor(values).view(1, 2, 1, -1)

    half, two = math.log(0.5), torch.tensor([[2.0]])
    k, v = tokens(math.log(3), 0.0)[..., 0], tokens(10.0, 20.0)[..., 0]
    out, _ = ops.wkv4(k, v, torch.tensor([half]), two[0].log(), backend="reference")
    assert out.flatten().tolist() == pytest.approx([10, (3 * 10 + 2 * 20) / (3 + 2)])

    r, k, v, w = tokens(1.0, 3.0), tokens(5.0, 7.0), tokens(1.0, 10.0), tokens(-9.0, half)
    out, state = ops.wkv6(r, k, v, w, two, output_final_state=True, backend="reference")
    assert [*out.flatten().tolist(), state.item()] == pytest.approx([2 * 5, 3 * (5 + 2 * 70), 5 / 2 + 70])

    # The slots end with the keys (log 3, 0) and the values (4, 40).
    q, k, v = tokens(0.0, 1.0), tokens(math.log(9), 0.0), tokens(8.0, 40.0)
    out, _ = ops.gsa(q, k, v, tokens(1.0, 0.0, 0.0, 1.0), tokens(0.0, 0.0, half, 0.0), backend="reference")
    assert out.flatten().tolist() == pytest.approx([8 / 2, 0.75 * 4 + 0.25 * 40])


@each_operation
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-4), (torch.bfloat16, 0.05)], ids=str)
def test_the_oracle_notices_an_error_in_any_result(operation, dtype, error):
    call = Case(operation, **SMALL).build("cpu", dtype)
    right = evaluate(on_backend(operation, "reference"), call)
    assert len(right) >= 6 + len(STATE_PARTS[operation])
    expected, limit = answer(call), limits_for(call)
    for name, value in right.items():
        with pytest.raises(AssertionError, match=f"'{name}: "):
            assert_accurate(right | {name: value * (1 + error)}, call, expected, limit)
