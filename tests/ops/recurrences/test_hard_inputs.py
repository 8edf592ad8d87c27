"""Inputs that broke other implementations."""

import math
from dataclasses import replace

import pytest
import torch

from tests.ops.recurrences.cases import (
    OPERATIONS,
    Case,
    each_gated_operation,
    each_operation,
    on_gpu_kernels,
    on_quick_targets,
)
from tests.ops.recurrences.oracle import assert_conforms, check, limits_for, map_floats, on_backend, parts_of
from tests.ops.targets import on_targets

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
WIDE_KEYS = {"key_dim": 64, "value_dim": 16, "group": 1}


@on_quick_targets
@each_gated_operation
@both_precisions
@pytest.mark.parametrize("sizes", [{}, WIDE_KEYS], ids=["K16 V64", "K64 V16"])
def test_an_initial_state_that_is_not_square(target, operation, dtype, sizes):
    check(target, Case(operation, length=65, **sizes), dtype)


@on_quick_targets
@each_gated_operation
@both_precisions
@pytest.mark.parametrize(("length", "gates"), [(60, "-3"), (64, "-100 at 16"), (65, "strong")])
def test_gates_that_overflow_a_chunked_form(target, operation, dtype, length, gates):
    check(target, Case(operation, batch=1, length=length, gates=gates), dtype)


@on_quick_targets
def test_slots_that_are_all_alike_give_no_gradient_to_queries_and_keys(target):
    call = Case("gsa", length=60, gates="-3", state=False, final=False).build(target.device, torch.float32)
    call.arguments["s"] = -call.arguments["g"].expm1()
    found = assert_conforms(target.gsa, call)
    assert max(found["d_q"].abs().max(), found["d_k"].abs().max()) < 1e-4


@on_quick_targets
@each_gated_operation
@pytest.mark.parametrize("gates", ["2% at -1e4", "2% at -inf"])
def test_three_thousand_tokens_with_hard_gates(target, operation, gates):
    case = Case(operation, batch=1, length=3000, gates=gates)
    check(target, case, oracle=on_backend(operation, "portable"))


@on_gpu_kernels
@each_gated_operation
@both_precisions
def test_long_sequences_with_hard_gates_at_full_size(target, operation, dtype):
    sizes = {"batch": 1, "heads": 4, "group": 1, "key_dim": 128, "value_dim": 128, "slots": 64}
    for gates in ("2% at -1e4", "2% at -inf"):
        case = Case(operation, **sizes, length=200, gates=gates)
        limit = limits_for(case.build(target.device, dtype))  # Plain PyTorch needs memory for every pair of tokens.
        for length in (3000, 12000, 24000):
            check(target, replace(case, length=length), dtype, oracle=on_backend(operation, "portable"), limit=limit)


@on_quick_targets
@each_operation
def test_head_size_60_amid_nan(target, operation):
    case = Case(operation, batch=1, channels=60, key_dim=60, value_dim=60, slots=60, layout="amid NaN")
    check(target, case)
    check(target, replace(case, length=1, loss=()))


@on_quick_targets
@each_operation
@pytest.mark.parametrize("layout", ["batch", "packed"])
def test_nan_in_one_sequence_stays_there(target, operation, layout):
    case = Case(operation, batch=3, length=20, packed=(20, 20, 20) if layout == "packed" else ())
    call = case.build(target.device, torch.float32)

    def run(arguments):
        leaves = map_floats(lambda x: x.detach().requires_grad_(), arguments)
        out, state = getattr(target, operation)(**leaves)
        gradients = torch.autograd.grad(out, [leaves["k"], leaves["v"]], call.seeds["out"])
        return [x.reshape(3, -1)[::2] for x in (out, *parts_of(state), *gradients)]

    clean = run(call.arguments)
    for name in "kv":
        call.arguments[name].view(3, -1)[1] = math.nan
    torch.testing.assert_close(run(call.arguments), clean)


@on_quick_targets
@each_operation
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "tokens"])
def test_input_offsets_past_2_to_the_31(target, operation, axis):
    """The inputs are views into 4 GiB, of which a few pages are touched."""
    call = Case(operation, batch=3, length=3).build(target.device, torch.bfloat16)
    step, start = 2**30 + 2**16, 0
    buffer = torch.empty(2 * step + 2**16, dtype=torch.bfloat16, device=target.device)
    for name, x in call.arguments.items():
        if len(name) == 1 and x.ndim > 2:
            strides = [step if index == axis else stride for index, stride in enumerate(x.stride())]
            call.arguments[name] = buffer.as_strided(x.shape, strides, start).copy_(x)
            start += x.numel()
    assert_conforms(getattr(target, operation), call)


def after_filler(axis, count):
    """For `through`: put rows (axis 0) or tokens of padding (axis 1) first, and leave their results out."""

    def extend(x, axis):
        zeros = x.new_zeros(()).expand(*x.shape[:axis], count, *x.shape[axis + 1 :])
        return torch.cat([zeros, x], axis)

    def through(function):
        def extended(initial_state, **arguments):
            timed = {name: x for name, x in arguments.items() if name == "key_mask" or getattr(x, "ndim", 0) > 2}
            if "cu_seqlens" in arguments:  # The filler is empty sequences.
                timed = {"cu_seqlens": arguments["cu_seqlens"]}
            arguments |= {name: extend(x, axis) for name, x in timed.items()}
            if axis == 1:
                out, state = function(**arguments, initial_state=initial_state)
                return out[:, count:], state
            state = map_floats(lambda x: extend(x, 0), {"initial_state": initial_state})
            out, state = function(**arguments, **state)
            state = map_floats(lambda x: x[count:].clone(), {"state": state})["state"]
            return out if "cu_seqlens" in arguments else out[count:].clone(), state

        return extended

    return through


@on_gpu_kernels
@each_operation
def test_more_programs_than_a_second_grid_axis_holds(target, operation):
    many = 2**16 + 16
    for case in (Case(operation, length=3), Case(operation, length=1, loss=()), Case(operation, packed=(3, 0, 5))):
        check(target, case, through=after_filler(0, many))
        torch.cuda.empty_cache()


@on_gpu_kernels
def test_the_largest_tensors(target):
    """Results with offsets past 2^31, and over 65,536 chunks. One test, so that no two of them share the memory."""
    if torch.cuda.mem_get_info()[1] < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    cases = [Case(operation, batch=1, length=200) for operation in OPERATIONS]
    cases += [replace(case, **WIDE_KEYS) for case in cases[1:]]
    try:
        for case in cases:
            arguments = case.build("cpu", torch.bfloat16).arguments
            rows = 2**31 // max(
                arguments["k"].numel(), arguments["v"].numel() * (case.group if "q" in arguments else 1)
            )
            check(target, case, torch.bfloat16, through=after_filler(0, rows + 1))
            torch.cuda.empty_cache()
        for case in (replace(cases[0], padding=("none",)), *cases[1:3]):
            check(target, case, torch.bfloat16, through=after_filler(1, 64 * (2**16 + 1)))
    finally:
        torch.cuda.empty_cache()


@on_targets(lambda target: target.backend == "triton")
@each_gated_operation
def test_float16_takes_the_half_precision_kernels_though_its_state_outgrows_it(target, operation, monkeypatch):
    from optimum.attune.backends.triton.recurrences import gated

    specs, launch = [], gated.launch
    monkeypatch.setattr(gated, "launch", lambda *it: specs.append(it[2]) or launch(*it))
    case = Case(operation, batch=1, heads=1, group=1, gates="0", loss=("out",))
    call = case.build(target.device, torch.float16)
    limit = limits_for(call)
    assert_conforms(getattr(target, operation), call, limit=limit)
    assert {it.half for it in specs if hasattr(it, "half")} == {True}
    if operation == "wkv6":
        call.arguments["initial_state"] *= 1e5
        call.arguments["r"] /= 100
        call.seeds["out"] /= 1000
        call.arguments["w"] = call.arguments["w"].float()
        assert_conforms(target.wkv6, call, limit=lambda name: 2e-3)
