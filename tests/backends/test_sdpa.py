"""When torch's kernels are chosen over the project's own. Their results are in the conformance suite."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune import Call, ops
from optimum.attune.backends import registry
from tests.ops.attention_cases import LAYOUTS, Case
from tests.ops.attention_oracle import assert_conforms


def _call(*features, dtype=torch.bfloat16, head_dim=128, value_dim=128):
    return Call("attention", torch.device("cuda"), dtype, head_dim, value_dim, frozenset(features))


@pytest.mark.parametrize(
    ("call", "preferred"),
    [
        (_call("causal", "round_length", "backward"), True),
        (_call("short_query", "unequal_lengths"), True),
        (_call("causal", "backward"), False),
        (_call("causal", "round_length", "backward", "deterministic"), False),
    ],
)
def test_preferred_to_triton_only_where_faster(call, preferred):
    backends = registry.all_backends()
    assert (backends["sdpa"].priority(call) > 50) == preferred


@pytest.mark.parametrize(
    "call",
    [
        _call("short_query", "unequal_lengths", "large"),
        _call("causal", "round_length", "backward", "grouped_heads", "large", head_dim=64, value_dim=64),
    ],
)
@pytest.mark.parametrize(("capability", "preferred"), [((9, 0), False), ((8, 0), True)])
def test_large_calls_go_to_triton_only_on_the_card_where_it_was_measured(monkeypatch, call, capability, preferred):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (registry.all_backends()["sdpa"].priority(call) > 50) == preferred


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (_call("key_mask", dtype=torch.float16), "key_mask"),
        (_call("causal", "unequal_lengths", dtype=torch.float16), "as many queries as keys"),
        (_call(dtype=torch.float16, value_dim=64), "one head size"),
        (_call(dtype=torch.float64), "float64"),
    ],
)
def test_refuses_what_torch_would_get_wrong_or_run_in_quadratic_memory(call, cause):
    (reason,) = registry.verdict("sdpa", call).reasons
    assert cause in reason


@pytest.mark.gpu
def test_decoding_avoids_cudnn_which_plans_anew_for_each_length():
    q, k = (torch.randn(1, tokens, 4, 64, device="cuda", dtype=torch.bfloat16) for tokens in (1, 77))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.attention(q, k, k)
    names = {event.name for event in profile.events()}
    assert "aten::_flash_attention_forward" in names
    assert not any("cudnn" in name for name in names)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_the_kernel_gets_the_output_gradient_in_one_layout(compiler):
    """The CPU's kernel stands in for cuDNN's, and shows what it is given."""
    strides, backward = set(), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    class Spy(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is backward:
                strides.add(args[0].transpose(1, 2).stride())
            return function(*args, **kwargs or {})

    def attention(q, k, v):
        return registry.named("sdpa").attention(q, k, v, causal=True, scale=0.2)

    torch.compiler.reset()
    attention = torch.compile(attention, backend=compiler, fullgraph=True) if compiler else attention
    arguments, d_out = Case(batch=2, q_len=35, layout="heads_first").build("cpu", torch.float32)
    inputs = [arguments[name].requires_grad_() for name in "qkv"]
    for layout in LAYOUTS.values():
        out, seed = attention(*inputs), layout(d_out.contiguous())
        with Spy():
            torch.autograd.grad(out, inputs, seed)
    assert strides == {d_out.contiguous().stride()}


@pytest.mark.gpu
def test_a_cached_plan_does_not_read_the_output_gradient_with_an_earlier_calls_strides():
    arguments, d_out = Case(batch=2, q_len=128, causal=True, layout="heads_first").build("cuda", torch.bfloat16)
    for seed in (d_out, d_out.contiguous()):
        assert_conforms(functools.partial(ops.attention, backend="sdpa"), arguments, seed)
