"""When torch's kernels are chosen over the project's own. Their results are in the conformance suite."""

import pytest
import torch

from optimum.attune import Call, ops
from optimum.attune.backends import registry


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
