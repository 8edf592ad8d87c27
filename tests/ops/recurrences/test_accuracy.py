"""Outputs, states and every gradient, on every backend."""

from dataclasses import replace

import pytest
import torch

from tests.ops.recurrences.cases import (
    GATES,
    LAYOUTS,
    OPERATIONS,
    STATE_PARTS,
    Case,
    each_gated_operation,
    each_operation,
    on_every_target,
    on_quick_targets,
)
from tests.ops.recurrences.oracle import assert_conforms, check, differentiable, evaluate, in_pieces, map_floats


def small_if_interpreted(target, case):
    return replace(case, batch=1, channels=12, heads=1, value_dim=24, slots=16) if target.interpreted else case


@on_every_target
@each_operation
def test_across_a_chunk_boundary_with_any_gates(target, operation):
    check(target, small_if_interpreted(target, Case(operation, length=67, gates="any", layout="amid NaN")))


@on_every_target
@each_operation
def test_without_states(target, operation):
    check(target, small_if_interpreted(target, Case(operation, length=14, state=False, final=False)))


@on_every_target
@each_operation
def test_an_empty_sequence_hands_its_state_through(target, operation):
    case = small_if_interpreted(target, Case(operation, packed=(3, 0, 5)))
    found, call = check(target, case), case.build(target.device, torch.float32)
    for part in STATE_PARTS[operation]:
        assert torch.equal(found[part][1], differentiable(operation, call.arguments)[part][1])
        torch.testing.assert_close(found[f"d_{part}"][1], call.seeds[part][1])


@on_every_target
@each_operation
def test_one_token_steps(target, operation):
    case = Case(operation, length=2 if target.interpreted else 12, gates="any", loss=(), layout="heads first")
    check(target, small_if_interpreted(target, case), through=in_pieces(range(1, case.length)))


@on_quick_targets
@each_operation
@pytest.mark.parametrize(
    ("dtype", "float32_gates"),
    [(torch.float64, False), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)],
    ids=["float64", "bfloat16", "bfloat16 with float32 gates", "float16"],
)
def test_dtypes(target, operation, dtype, float32_gates):
    case = Case(operation, float32_gates=float32_gates)
    check(target, case, dtype)
    check(target, replace(case, length=33, gates="any"), dtype)
    check(target, replace(case, length=1, loss=()), dtype)


@on_quick_targets
@each_operation
def test_float64_is_right_over_many_chunks(target, operation):
    """`portable` in float64 is the oracle of the long cases."""
    case = Case(operation, batch=1, length=1100 if operation == "wkv4" else 530, value_dim=8, gates="2% at -inf")
    check(target, case, torch.float64)


@on_quick_targets
@each_operation
@pytest.mark.parametrize("gates", GATES)
def test_gates(target, operation, gates):
    check(target, Case(operation, batch=1, length=140, gates=gates))


@on_quick_targets
@each_operation
def test_lengths(target, operation):
    for length in (1, 2, 15, 16, 17, 63, 64, 65, 128, 129):
        check(target, Case(operation, batch=1, length=length))


@on_quick_targets
@each_operation
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "contiguous"])
def test_strides(target, operation, layout):
    check(target, Case(operation, length=20, layout=layout))
    check(target, Case(operation, length=1, layout=layout, loss=()))


@on_quick_targets
@each_operation
def test_expanded_tensors(target, operation):
    """A learned initial state is expanded over the batch, and the gradient of a sum over everything."""
    call = Case(operation, batch=3, length=20).build(target.device, torch.float32)
    arguments = map_floats(lambda x: x[:1].expand_as(x) if x.ndim > 1 else x, call.arguments)
    seeds = map_floats(lambda x: x.new_ones(()).expand_as(x), call.seeds)
    assert_conforms(getattr(target, operation), call._replace(arguments=arguments, seeds=seeds))


@on_quick_targets
@each_operation
@pytest.mark.parametrize("state", [True, False], ids=["state", "no state"])
def test_packed(target, operation, state):
    check(target, Case(operation, packed=(0, 64, 1, 0, 0, 70, 17, 0), state=state, gates="2% at -inf"))
    check(target, Case(operation, packed=(0, 1, 0), state=state, loss=()))
    check(target, Case(operation, packed=(1, 1, 1), state=state, loss=()))


@on_quick_targets
@each_operation
def test_boundaries_may_be_strided_int64(target, operation):
    call = Case(operation, packed=(9, 0, 12)).build(target.device, torch.float32)
    call.arguments["cu_seqlens"] = call.arguments["cu_seqlens"].long().repeat_interleave(2)[::2]
    assert_conforms(getattr(target, operation), call)


@on_quick_targets
@pytest.mark.parametrize(
    ("operation", "result"),
    [(operation, part) for operation in OPERATIONS for part in ("out", *STATE_PARTS[operation])],
)
def test_a_loss_on_one_result_alone(target, operation, result):
    check(target, Case(operation, loss=(result,)))
    check(target, Case(operation, batch=1, gates="weak", loss=(result,)))  # The initial state still counts.


@on_quick_targets
@each_operation
def test_without_gradients(target, operation):
    check(target, Case(operation, loss=()))
    check(target, Case(operation, length=1, loss=(), state=False, final=False))


@on_quick_targets
@each_operation
def test_any_one_input_alone_may_need_a_gradient_and_twice(target, operation):
    function = getattr(target, operation)
    call = Case(operation, length=9, loss=("out",)).build(target.device, torch.float32)
    expected = evaluate(function, call)
    for name, leaf in differentiable(operation, call.arguments).items():
        leaf.requires_grad_()
        out, _ = function(**call.arguments)
        for _ in range(2):  # A backward pass must not spoil what was kept.
            (found,) = torch.autograd.grad(out, leaf, call.seeds["out"], retain_graph=True)
            torch.testing.assert_close(found, expected[f"d_{name}"])
        leaf.requires_grad_(False)


@on_quick_targets
@each_gated_operation
@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_scale(target, operation, scale):
    check(target, Case(operation, length=20, scale=scale))
    check(target, Case(operation, length=1, scale=scale, loss=()))


WIDTHS = {
    "tiny": (torch.float32, {"heads": 3, "group": 3, "key_dim": 5, "value_dim": 1, "slots": 3}),
    "odd": (torch.bfloat16, {"heads": 1, "group": 1, "key_dim": 200, "value_dim": 72, "slots": 80}),
    "512": (torch.bfloat16, {"heads": 1, "group": 1, "key_dim": 512, "value_dim": 512, "slots": 64}),
    "512 in float32": (torch.float32, {"heads": 1, "group": 1, "key_dim": 512, "value_dim": 512, "slots": 64}),
}


@on_quick_targets
@each_gated_operation
@pytest.mark.parametrize("widths", WIDTHS)
def test_head_sizes(target, operation, widths):
    dtype, sizes = WIDTHS[widths]
    length = 18 if target.device == "cpu" and sizes["key_dim"] > 100 else 70
    case = Case(operation, batch=1, length=length, gates="2% at -inf", **sizes)
    check(target, case, dtype)
    check(target, replace(case, length=1, loss=()), dtype)


@on_quick_targets
@each_operation
@pytest.mark.parametrize("empty", [{"batch": 0}, {"length": 0}], ids=str)
def test_nothing_to_compute(target, operation, empty):
    call = Case(operation, **empty).build(target.device, torch.float32)
    given = differentiable(operation, call.arguments)
    found = evaluate(getattr(target, operation), call)
    assert found["out"].shape == call.seeds["out"].shape
    for part in STATE_PARTS[operation]:
        assert torch.equal(found[part], given[part])
        assert torch.equal(found[f"d_{part}"], call.seeds[part])


@on_quick_targets
@each_operation
def test_autocast_changes_nothing(target, operation):
    with torch.autocast(target.device, torch.bfloat16):
        check(target, Case(operation, length=20))


@on_quick_targets
@each_operation
def test_under_autocast_values_of_different_dtypes_take_the_widest(target, operation):
    call = Case(operation, length=20, loss=()).build(target.device, torch.float32)
    narrow = call.arguments["v"].bfloat16()
    call.arguments["v"] = narrow.float()
    function = torch.autocast(target.device, torch.bfloat16)(getattr(target, operation))
    assert_conforms(lambda **arguments: function(**arguments | {"v": narrow}), call)
