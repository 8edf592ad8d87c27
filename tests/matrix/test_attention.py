"""Attention on each backend, against float64 on the CPU."""

import functools

import torch

from optimum.attune import ops
from tests.matrix.cells import on_cells, operation_cells
from tests.matrix.crossing import on_device
from tests.ops.attention_cases import SINKS, Case
from tests.ops.attention_oracle import assert_accurate, assert_conforms, evaluate, reference

Usual = functools.partial(Case, heads=4, kv_heads=2, head_dim=64, causal=True)
CASES = {
    "causal": Usual(batch=2),
    "padded": Usual(padding=("left", "right", "holes"), q_len=40, k_len=70),
    "packed": Usual(packed=(20, 0, 1, 66)),
    "window": Usual(window=20),
    "bias": Usual(bias="b1qk", bias_hides_with="lowest", bias_hides_rows=True),
    "learned bias": Usual(batch=2, bias="1hqk"),
    "cap and sinks": Usual(softcap=2.0, sinks=SINKS, heads=8),
    "dropout": Usual(q_len=64),
    "decode": Usual(batch=2, q_len=1, k_len=150, backward=False),
}


@on_cells([cell for cell in operation_cells() if cell.subject == "attention"])
def test_attention(cell, device):
    attention = on_device(ops.attention, device, cell.backend)
    arguments, d_out = CASES[cell.feature].build("cpu", getattr(torch, cell.dtype))
    if cell.feature == "bias":
        assert_conforms_with_constant_bias(attention, arguments, d_out)
    elif cell.feature == "dropout":
        arguments["dropout"] = 0.25
        assert_conforms(attention, arguments, d_out, kept_weights(attention, arguments))
    else:
        assert_conforms(attention, arguments, d_out)


def assert_conforms_with_constant_bias(attention, arguments, d_out):
    """The oracle wants every gradient, so the one that the backend was not asked for is the reference's."""
    actual = evaluate(functools.partial(attention, bias=arguments["bias"]), without(arguments, "bias"), d_out)
    assert_accurate(evaluate(reference, arguments, d_out) | actual, arguments, d_out)


def without(arguments, name):
    return {other: value for other, value in arguments.items() if other != name}


def kept_weights(attention, arguments):
    """With one-hot values the output is the weights. The generator is left so that the next call drops the same."""
    q, v = arguments["q"], arguments["v"]
    one_hot = torch.eye(64, dtype=v.dtype)[None, :, None].expand_as(v).contiguous().requires_grad_()
    torch.manual_seed(1)
    kept = attention(**arguments | {"q": torch.zeros_like(q), "v": one_hot}).transpose(1, 2) != 0
    torch.manual_seed(1)
    visible = torch.ones(64, 64, dtype=torch.bool).tril()
    assert abs(kept[..., visible].float().mean() - 0.75) < 0.03
    return kept
