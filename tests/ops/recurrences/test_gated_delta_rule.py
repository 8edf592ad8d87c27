"""The gated delta rule's output, state and every gradient, against float64."""

import functools
import math
from dataclasses import replace

import pytest
import torch

from optimum.attune import ops
from tests.ops.recurrences.cases import GATES, Case, on_every_target, on_gpu_kernels, on_quick_targets
from tests.ops.recurrences.closed_forms import closed_form
from tests.ops.recurrences.oracle import (
    assert_conforms,
    check,
    evaluate,
    in_float64,
    in_pieces,
    limits_for,
    map_floats,
    on_backend,
)
from tests.ops.recurrences.test_hard_inputs import after_filler

case = functools.partial(Case, "gated_delta_rule", batch=1, heads=1, value_dim=24)
TUNED = {"heads": 2, "group": 1, "key_dim": 128, "value_dim": 128, "float32_gates": True}


def test_the_reference_is_the_definition():
    call = in_float64(case(batch=2, heads=2, length=5, scale=0.3).build("cpu", torch.float32))
    torch.testing.assert_close(evaluate(on_backend(call.operation, "reference"), call), evaluate(closed_form, call))


def test_a_full_update_overwrites_what_its_key_held():
    key, values = torch.eye(4)[[0, 1, 0]].view(1, 3, 1, 4), torch.tensor([3.0, 5.0, 7.0]).view(1, 3, 1, 1)
    gates = torch.zeros(1, 3, 1)
    out, state = ops.gated_delta_rule(key, key, values, gates, gates + 1, scale=1.0, output_final_state=True)
    assert (out.flatten().tolist(), state.flatten().tolist()) == ([3, 5, 7], [7, 5, 0, 0])


@on_every_target
def test_packed_with_any_gates_and_strides(target):
    check(target, case(packed=(3, 0, 18 if target.interpreted else 140), gates="any", layout="amid NaN"))


@on_every_target
def test_half_precision_across_a_chunk_boundary(target):
    """The interpreter has only float16, and takes the same path with it."""
    for dtype in (torch.float16,) if target.interpreted else (torch.float16, torch.bfloat16):
        check(target, case(length=67, group=1, gates="2% at -inf", state=False, final=False), dtype)


@on_every_target
def test_one_token_steps(target):
    check(target, case(batch=2, length=3, gates="any", loss=()), through=in_pieces([1, 2]))
    check(target, case(length=1, loss=(), state=False, final=False, normalizes=False))


@on_quick_targets
@pytest.mark.parametrize("gates", GATES)
def test_gates(target, gates):
    check(target, case(length=70, gates=gates))


@on_quick_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nearly_parallel_keys_with_beta_near_2(target, dtype):
    check(target, case(length=140, gates="weak", parallel_keys=True, float32_gates=True), dtype)


@on_quick_targets
def test_lengths_and_options(target):
    for length in (1, 2, 16, 64, 65):
        check(target, case(batch=2, heads=2, length=length, normalizes=False, scale=-0.3))
    for loss in (("out",), ("state",), ()):
        check(target, case(length=20, gates="weak", loss=loss))
    check(target, case(packed=(0, 1, 0), state=False, loss=()))


@on_quick_targets
@pytest.mark.parametrize(("key_dim", "value_dim"), [(5, 1), (96, 192), (256, 24)])
def test_head_sizes(target, key_dim, value_dim):
    sizes = case(length=18 if target.device == "cpu" else 70, group=3, key_dim=key_dim, value_dim=value_dim)
    check(target, sizes, torch.bfloat16)
    check(target, replace(sizes, length=1, loss=()), torch.bfloat16)


@on_quick_targets
def test_queries_and_keys_of_zero(target):
    """Padding gives them, and their inverse length is 1,000."""
    call = case(length=20, loss=("out",)).build(target.device, torch.float16)
    limit = limits_for(call)  # With such rows, plain PyTorch gives NaN.
    for name in "qk":
        call.arguments[name][:, 5:9] = 0
    call.arguments["v"][:, 5:9] *= 100
    call.seeds["out"] /= 64
    assert_conforms(target.gated_delta_rule, call, limit=limit)


@on_quick_targets
@pytest.mark.parametrize("packed", [(), (20, 20, 20)], ids=["batch", "packed"])
def test_nan_in_one_sequence_stays_there(target, packed):
    call = case(batch=3, length=20, packed=packed).build(target.device, torch.float32)
    clean = evaluate(target.gated_delta_rule, call)
    for name in "kv":
        call.arguments[name].view(3, -1)[1] = math.nan
    for name, found in evaluate(target.gated_delta_rule, call).items():
        assert torch.equal(found.reshape(3, -1)[::2], clean[name].reshape(3, -1)[::2]), name


@on_quick_targets
def test_a_compiler_crosses_it(target):
    compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    call = case(length=9).build(target.device, torch.float32)
    assert_conforms(compiled(on_backend(call.operation, target.backend)), call)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (
            {"v": torch.zeros(1, 4, 3, 24), "q": torch.zeros(1, 4, 2, 16), "k": torch.zeros(1, 4, 2, 16)},
            ValueError,
            "do not divide",
        ),
        ({"g": torch.zeros(1, 4, 2, 16)}, ValueError, r"g must have shape \[B=1, T=4, Hv=2\]"),
        ({"beta": 1.0}, TypeError, "beta must be a tensor"),
        ({"initial_state": torch.zeros(1, 2, 24, 16)}, ValueError, "initial_state must have shape"),
        ({"use_qk_l2norm_in_kernel": 1}, TypeError, "use_qk_l2norm_in_kernel must be True or False"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=words):
        ops.gated_delta_rule(**case(length=4).build("cpu", torch.float32).arguments | change)


@on_gpu_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("parallel_keys", [False, True], ids=["usual keys", "parallel keys"])
def test_heads_of_128(target, dtype, parallel_keys):
    check(
        target, case(**TUNED, length=200, gates="weak" if parallel_keys else "any", parallel_keys=parallel_keys), dtype
    )


@on_gpu_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_sequences_with_hard_gates(target, dtype):
    for gates in ("2% at -1e4", "2% at -inf"):
        short = case(**TUNED, length=200, gates=gates)
        limit = limits_for(short.build(target.device, dtype))
        check(target, replace(short, length=24_000), dtype, oracle=on_backend(short.operation, "portable"), limit=limit)


@on_gpu_kernels
def test_a_busy_card_gives_every_row_the_same_bits(target):
    """A race between a kernel's loads and its products shows only under load."""
    call = case(**TUNED, length=520).build(target.device, torch.bfloat16)
    alone = assert_conforms(target.gated_delta_rule, call)
    many = [map_floats(lambda x: x.expand(300, *x.shape[1:]), it) for it in (call.arguments, call.seeds)]
    for name, found in evaluate(target.gated_delta_rule, call._replace(arguments=many[0], seeds=many[1])).items():
        assert (found == alone[name]).all(), name


@on_gpu_kernels
def test_more_programs_than_a_second_grid_axis_holds(target):
    for it in (case(length=3), case(length=1, loss=()), case(packed=(3, 0, 5))):
        check(target, it, through=after_filler(0, 2**16 + 16))


@on_gpu_kernels
def test_offsets_past_2_to_the_31(target):
    if torch.cuda.mem_get_info()[0] < 70 * 2**30:
        pytest.skip("needs 70 GiB of free GPU memory")
    check(target, case(**TUNED, length=1024), torch.bfloat16, through=after_filler(0, 2**13 + 1))
    torch.cuda.empty_cache()
