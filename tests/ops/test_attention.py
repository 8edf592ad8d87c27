"""Conformance: every backend, on every device, against the reference in float64."""

import contextlib
import functools
import math

import pytest
import torch

from optimum.attune import Call
from optimum.attune.backends import registry
from tests.ops.attention_cases import EVERY_DTYPE, EVERYTHING, LARGE, MEDIUM, SMALL, Case
from tests.ops.attention_oracle import assert_accurate, assert_conforms, evaluate, reference
from tests.ops.targets import TARGETS, on_targets, usual_dtype

HALF = (torch.bfloat16, torch.float16)
CASES = SMALL | MEDIUM | LARGE
# These have a gradient that is zero or a handful of numbers, where the ratio of two rounding errors is chance.
FLOAT32_ONLY = {"one_token", "one_key", "window_of_one", "zero_scale", "zero_scale_padded", "padded_to_nothing"}


def _runs(target):
    """Each (case, dtype) to run. A new combination costs Triton a compilation, or the interpreter a second."""
    if target.backend == "sdpa":
        plain = [name for name, case in SMALL.items() if case.bias is None and not case.sinks]
        yield from ((name, torch.bfloat16) for name in plain if name not in FLOAT32_ONLY)
        yield from ((name, dtype) for name in EVERY_DTYPE for dtype in (torch.float16, torch.float32))
    else:
        yield from ((name, torch.float32) for name in SMALL)
        yield from ((name, dtype) for name in EVERY_DTYPE for dtype in HALF)
    if target.backend in ("cpu", "portable"):
        yield from ((name, torch.float64) for name in EVERY_DTYPE)
        yield from ((name, dtype) for name in MEDIUM for dtype in (torch.float32, torch.bfloat16))
    if target.device == "cuda":
        yield from ((name, torch.bfloat16) for name in LARGE)


@pytest.mark.parametrize(
    ("target", "name", "dtype"),
    [
        pytest.param(target, name, dtype, id=f"{target}-{name}-{str(dtype).removeprefix('torch.')}", marks=target.marks)
        for target in TARGETS
        for name, dtype in _runs(target)
    ],
)
def test_matches_the_reference(target, name, dtype):
    assert_conforms(target.attention, *CASES[name].build(target.device, dtype))


@on_targets(lambda target: target.backend != "sdpa")
def test_no_required_feature_is_refused(target):
    """A refusal skips the tests here, so the backends that must do everything may refuse nothing."""
    features = [
        *("causal", "key_mask", "cu_seqlens", "window", "softcap", "sinks", "bias", "dropout", "grouped_heads"),
        *("unequal_lengths", "short_query", "round_length", "backward", "deterministic"),
    ]
    dtypes = [torch.float32, torch.float16]
    dtypes += [] if target.interpreted else [torch.bfloat16]
    dtypes += [] if target.backend == "triton" else [torch.float64]
    device = torch.empty(0, device=target.device).device
    for dtype in dtypes:
        for sizes in ((1, 1), (7, 33), (32, 32), (60, 60), (192, 128), (256, 256)):
            for present in ([], features, *([name] for name in features)):
                call = Call("attention", device, dtype, *sizes, frozenset(present))
                assert registry.verdict(target.backend, call).reasons == [], call


@on_targets()
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0), (2, 0, 0)])
def test_an_empty_axis_gives_zeros(target, batch, q_len, k_len):
    make = functools.partial(torch.ones, device=target.device, dtype=usual_dtype(target))
    arguments = {"q": make(batch, q_len, 2, 32), "k": make(batch, k_len, 2, 32), "v": make(batch, k_len, 2, 32)}
    results = evaluate(target.attention, arguments | {"causal": True}, make(batch, q_len, 2, 32))
    assert results["out"].shape == (batch, q_len, 2, 32)
    assert not any(x.any() for x in results.values())


@on_targets()
@pytest.mark.parametrize("hide_with", ["key_mask", -math.inf, "lowest", -1e9])
def test_left_padding_leaves_real_tokens_as_in_the_unpadded_run(target, hide_with):
    dtype, pad = usual_dtype(target), 37
    arguments, d_out = Case(causal=True).build(target.device, dtype)
    real = torch.arange(70, device=target.device)[None] >= pad
    unpadded = {name: x[:, pad:] if name in ("q", "k", "v") else x for name, x in arguments.items()}
    if hide_with == "key_mask":
        arguments["key_mask"] = real
    else:
        fill = torch.finfo(dtype).min if hide_with == "lowest" else hide_with
        arguments["bias"] = torch.zeros_like(real, dtype=dtype).masked_fill(~real, fill)
    # -1e9 is a number like any other: a row that has nothing else attends to it, and the loss ignores that row.
    hides = hide_with != -1e9
    results = evaluate(target.attention, arguments, d_out if hides else d_out * real[..., None, None])
    assert all(x.isfinite().all() for x in results.values())
    results.pop("d_bias", None)
    assert_accurate({name: x[:, pad:] for name, x in results.items()}, unpadded, d_out[:, pad:])
    for name, x in results.items():
        assert not x[:, :pad].any() or (name == "out" and not hides), f"{name} is not zero on the padding"


@on_targets()
@pytest.mark.parametrize("causal", [False, True])
def test_padding_is_never_attended(target, causal):
    arguments, _ = Case(causal=causal, padding=("left", "right"), q_len=40).build(target.device, usual_dtype(target))
    loud = {name: arguments[name].masked_fill(~arguments["key_mask"][..., None, None], 3e4) for name in "kv"}
    assert torch.equal(target.attention(**arguments | loud), target.attention(**arguments))


@on_targets()
def test_new_tokens_after_a_cache_equal_the_uncached_run(target):
    arguments, _ = Case(q_len=7, causal=True).build(target.device, usual_dtype(target))
    cached = arguments | {"q": arguments["q"][:, 5:]}
    assert_accurate({"out": target.attention(**arguments)[:, 5:]}, cached, None)
    assert_accurate({"out": target.attention(**cached)}, cached, None)


@on_targets()
def test_the_gradient_of_a_sum(target):
    arguments, d_out = Case(causal=True, q_len=40).build(target.device, usual_dtype(target))
    assert_conforms(target.attention, arguments, d_out.new_ones(()).expand_as(d_out))


@on_targets(lambda target: target.backend != "sdpa")
@pytest.mark.parametrize("name", ["q", "v", "sinks", "bias"])
def test_one_input_alone_may_need_a_gradient(target, name):
    arguments, d_out = Case(**EVERYTHING, q_len=20, k_len=30, padding=("holes",)).build(target.device, torch.float32)
    expected = evaluate(reference, arguments, d_out)[f"d_{name}"]
    leaf = arguments[name].requires_grad_()
    target.attention(**arguments).backward(d_out)
    assert (leaf.grad - expected).norm() <= 1e-4 * expected.norm()


@on_targets()
def test_the_output_is_a_new_tensor_in_any_grad_mode(target):
    arguments, _ = Case(q_len=1, k_len=20).build(target.device, usual_dtype(target))
    inputs = {arguments[name].untyped_storage().data_ptr() for name in "qkv"}
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            out = target.attention(**arguments)
        assert out.untyped_storage().data_ptr() not in inputs
        assert not out.requires_grad
        assert_accurate({"out": out}, arguments, None)


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@on_targets()
@pytest.mark.parametrize("name", ["padded_causal_grouped", "bias_causal_grouped", "bias_111k", "decode_padded"])
def test_deterministic_when_torch_asks(target, name, monkeypatch):
    """This mode also fills new tensors with NaN, which shows any element that a kernel leaves unwritten."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    arguments, d_out = SMALL[name].build(target.device, usual_dtype(target))
    with deterministic_algorithms():
        first, second = (evaluate(target.attention, arguments, d_out) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_accurate(first, arguments, d_out)


@on_targets(lambda target: target.device == "cuda")
@pytest.mark.parametrize("name", ["large_d128", "large_bias"])
def test_deterministic_when_many_blocks_race(target, name, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    arguments, d_out = LARGE[name].build(target.device, torch.bfloat16)
    with deterministic_algorithms():
        first, *others = (evaluate(target.attention, arguments, d_out) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@on_targets()
def test_autocast_casts_the_inputs_and_nothing_inside(target):
    dtype = torch.float16 if target.interpreted else torch.bfloat16
    arguments, d_out = Case(causal=True).build(target.device, dtype)
    expected = evaluate(target.attention, arguments, d_out)
    mixed = arguments | {"q": arguments["q"].float(), "k": arguments["k"].float()}
    with torch.autocast(target.device, dtype):  # Backward runs inside the block too, as some training loops have it.
        actual = evaluate(target.attention, mixed, d_out)
    assert [x.dtype for x in actual.values()] == [dtype, torch.float32, torch.float32, dtype]
    assert torch.equal(actual["out"], expected["out"])
    assert_accurate({name: x.to(dtype) for name, x in actual.items()}, arguments, d_out)
    if target.backend != "sdpa":
        assert all(torch.equal(actual[name].to(dtype), expected[name]) for name in actual)


@on_targets(lambda target: not target.interpreted)
@pytest.mark.parametrize(
    "options",
    [{}, {"dropout": 0.1}, {"window": 50}, {"bias": "1h1k"}, {"value_dim": 16}, {"padding": ("holes",)}],
    ids=lambda options: "".join(options) or "causal",
)
def test_bytes_saved_for_backward_are_linear_in_length(target, options):
    def saved_bytes(length):
        shape = {name: value for name, value in options.items() if name != "dropout"}
        arguments, _ = Case(q_len=length, causal=True, **shape).build(target.device, usual_dtype(target))
        arguments["q"].requires_grad_()
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.untyped_storage().nbytes()), id):
            target.attention(**arguments, dropout=options.get("dropout", 0.0))
        return sum(sizes)

    assert 0 < saved_bytes(2048) <= 2.02 * saved_bytes(1024)


@on_targets(lambda target: target.device == "cuda")
@pytest.mark.parametrize(("batch", "heads"), [(2048, 32), (66_000, 1), (1, 66_000)])
@pytest.mark.parametrize("q_len", [1, 20])
def test_more_rows_than_a_grid_axis_holds(target, batch, heads, q_len):
    case = Case(batch=batch, heads=heads, q_len=q_len, k_len=20, head_dim=32, causal=True, backward=q_len > 1)
    arguments, d_out = _drawn_on_device(case, target.device)
    assert_accurate(evaluate(target.attention, arguments, d_out), arguments, d_out)


def _drawn_on_device(case, device):
    """Drawn on the device: the host is slow at this size."""
    make = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    q, k, v = (make(case.batch, length, case.heads, case.head_dim) for length in (case.q_len, case.k_len, case.k_len))
    return {"q": q, "k": k, "v": v, "causal": case.causal}, torch.randn_like(q) if case.backward else None


def _spread_out(x, axis, storage, offset):
    """The same values, with a stride along `axis` that fits 32 bits and puts the last slice past element 2**31."""
    strides = list(x.stride())
    strides[axis] = (2**31 // (x.shape[axis] - 1) // 4096 + 1) * 4096
    return storage.as_strided(x.shape, strides, offset).copy_(x)


@on_targets(lambda target: target.device == "cuda")
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("bias", [None, "bhqk"])
def test_element_offsets_past_2_to_the_31(target, axis, bias):
    arguments, d_out = Case(batch=3, heads=3, q_len=40, bias=bias, causal=True).build(target.device, torch.bfloat16)
    storage = torch.full((2**31 + 2**20,), math.nan, device=target.device, dtype=torch.bfloat16)
    tensors = {name: arguments[name] for name in ("q", "k", "v", "bias") if name in arguments} | {"d_out": d_out}
    far = {name: _spread_out(x, axis, storage, 2**15 * index) for index, (name, x) in enumerate(tensors.items())}
    assert all(torch.equal(far[name], tensors[name]) for name in tensors)
    far_d_out = far.pop("d_out")
    assert_accurate(evaluate(target.attention, arguments | far, far_d_out), arguments, d_out)


@on_targets(lambda target: target == ("triton", "cuda"))
def test_outputs_with_more_than_2_to_the_31_elements(target):
    case = Case(batch=2**13 + 1, heads=32, q_len=64, k_len=64, head_dim=128, causal=True)
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    arguments, d_out = _drawn_on_device(case, target.device)
    last = {name: x[-1:].clone() for name, x in evaluate(target.attention, arguments, d_out).items()}
    assert_accurate(last, arguments | {name: arguments[name][-1:] for name in "qkv"}, d_out[-1:])
    del arguments, d_out
    torch.cuda.empty_cache()


@on_targets(lambda target: target.backend != "sdpa")
def test_queries_far_before_the_first_key_read_nothing(target):
    case = Case(padding=("left", "right"), causal=True, q_len=200, k_len=30)
    arguments, d_out = case.build(target.device, torch.float32)
    for name, junk in (("k", math.nan), ("v", math.nan), ("key_mask", True)):
        x = arguments[name]
        arguments[name] = torch.cat([x.new_full((8, *x.shape[1:]), junk), x])[8:]
    assert_conforms(target.attention, arguments, d_out)


@on_targets()
def test_a_scale_too_small_for_float32_gives_even_weights(target):
    arguments, _ = Case(causal=True, q_len=20, backward=False).build(target.device, usual_dtype(target))
    assert torch.equal(target.attention(**arguments | {"scale": 1e-50}), target.attention(**arguments | {"scale": 0.0}))
