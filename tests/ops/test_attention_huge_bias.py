"""Rows whose whole bias is huge, as older models mask them. float32 rounds their scores, so float64 cannot judge."""

import pytest
import torch

from tests.ops.attention_cases import EVERYTHING, GROUPED, Case
from tests.ops.attention_oracle import evaluate, plain_attention, relative_error
from tests.ops.targets import on_targets

CASES = {
    "dense": Case(bias="bhqk"),
    "padded_causal": Case(bias="b1qk", causal=True, padding=("left", "holes"), q_len=40, **GROUPED),
    "everything": Case(**EVERYTHING, packed=(30, 0, 41)),
    "per_key": Case(bias="b11k", batch=2, q_len=20, k_len=70),
    # Long enough for the keys to be split between programs, which see different numbers of them.
    "decode": Case(bias="111k", q_len=1, k_len=2100, heads=1, head_dim=16, padding=("right",)),
}


def with_shifted_rows(arguments, shift):
    """Every third query gets the shift, or the first row of the batch if the queries share their bias."""
    bias = arguments["bias"].clone()
    (bias[:, :, ::3] if bias.shape[2] > 1 else bias[0]).add_(shift)
    return arguments | {"bias": bias}


@on_targets(lambda target: target.backend != "sdpa")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shift", [-1e4, -1e9, -1e30])
def test_results_are_those_of_plain_float32(target, name, shift):
    arguments, d_out = CASES[name].build(target.device, torch.float32)
    arguments = with_shifted_rows(arguments, shift)
    found, plain = (evaluate(attention, arguments, d_out) for attention in (target.attention, plain_attention))
    for result in found:
        assert relative_error(found[result], plain[result].double(), 1.0) <= 1e-4, result


@on_targets(lambda target: target.backend != "sdpa")
@pytest.mark.parametrize("shift", [-1e4, -1e6, -1e9, 1e9, -1e30])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_backward_uses_the_weights_of_forward(target, shift, head_dim, dtype):
    """With the identity for values the output is the weights, and with it for `d_out` so is the values' gradient."""
    case = Case(bias="bhqk", q_len=head_dim, head_dim=head_dim, heads=1, float32_extras=True)
    arguments, _ = case.build(target.device, dtype)
    # Products of small integers are exact in any order, so that no score rounds the other way in the backward pass.
    arguments |= {"q": arguments["q"].round(), "k": arguments["k"].round(), "scale": 0.125}
    identity = torch.eye(head_dim, device=target.device, dtype=dtype)[None, :, None]
    found = evaluate(target.attention, with_shifted_rows(arguments | {"v": identity}, shift), identity)
    limit = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert relative_error(found["d_v"].transpose(1, 3), found["out"].double(), 1.0) <= limit
