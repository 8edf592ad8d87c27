"""The oracle itself, against values worked by hand and against torch's attention."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.ops.attention_cases import EVERYTHING, SMALL, Case
from tests.ops.attention_oracle import assert_accurate, evaluate, plain_attention, reference

LN2, LN3 = math.log(2), math.log(3)


def weights(scores, q_len=1, **options):
    """The attention weights [Tq, Tk] of one head whose every query has these scores."""
    k = torch.tensor(scores, dtype=torch.float64).view(1, -1, 1, 1)
    v = torch.eye(len(scores), dtype=torch.float64)[None, :, None]
    tensors = {name: torch.tensor(x) for name, x in options.items() if isinstance(x, list)}
    return reference(k.new_ones(1, q_len, 1, 1), k, v, **options | tensors)[0, :, 0]


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([0, LN3], {}, [1 / 4, 3 / 4]),
        ([0, LN3], {"scale": 2.0}, [1 / 10, 9 / 10]),
        ([0, LN3], {"scale": -1.0}, [3 / 4, 1 / 4]),
        ([0, LN3], {"bias": [LN2, 0.0]}, [2 / 5, 3 / 5]),
        ([0, LN3], {"bias": [0.0, -math.inf]}, [1, 0]),
        ([0, LN3], {"bias": [torch.finfo(torch.float32).min] * 2}, [0, 0]),
        ([0, LN3], {"sinks": [LN2]}, [1 / 6, 3 / 6]),
        ([0, LN3], {"sinks": [LN2], "scale": 2.0}, [1 / 12, 9 / 12]),
        ([0, LN3], {"sinks": [-math.inf]}, [1 / 4, 3 / 4]),
        ([-1e3, 1e3], {"softcap": LN2}, [1 / 5, 4 / 5]),
        ([-1e3, 1e3], {"softcap": LN2, "bias": [2 * LN2, 0.0], "scale": 5.0}, [1 / 2, 1 / 2]),
        ([0, 9, LN3], {"key_mask": [[True, False, True]]}, [1 / 4, 0, 3 / 4]),
        ([0, LN3], {"key_mask": [[False, False]], "sinks": [1.0]}, [0, 0]),
    ],
)
def test_weights_worked_by_hand(scores, options, expected):
    assert weights(scores, **options)[0].tolist() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({"causal": True}, "x.. xx. xxx"),
        ({"causal": True}, "xxx. xxxx"),
        ({"causal": True}, ".. x. xx"),
        ({"window": 2}, "xx.. xxx. .xxx ..xx"),
        ({"window": 2}, ".xxx ..xx"),
        ({"window": 2, "causal": True}, "x... xx.. .xx. ..xx"),
        ({"window": 1}, "x. .x"),
        ({"cu_seqlens": [0, 1, 1, 4]}, "x... .xxx .xxx .xxx"),
        ({"cu_seqlens": [0, 2, 4], "causal": True}, "x... xx.. ..x. ..xx"),
        ({"key_mask": [[False, True, True]], "causal": True}, "... .x. .xx"),
    ],
)
def test_which_keys_each_query_sees(options, picture):
    rows = weights([0] * len(picture.split()[0]), len(picture.split()), **options)
    assert " ".join("".join("x" if weight else "." for weight in row) for row in rows) == picture


@pytest.mark.parametrize("name", [name for name, case in SMALL.items() if not case.sinks and not case.softcap])
def test_it_equals_torch_attention_with_a_mask_built_in_loops(name):
    case = SMALL[name]
    arguments, d_out = case.build("cpu", torch.float64)
    q_len, k_len = arguments["q"].shape[1], arguments["k"].shape[1]
    document = [index for index, length in enumerate(case.packed) for _ in range(length)]

    def sees(i, j):
        behind = i + k_len - q_len - j
        in_reach = (behind >= 0 or not case.causal) and abs(behind) < (case.window or math.inf)
        return in_reach and (not document or document[i] == document[j])

    visible = torch.tensor(list(itertools.starmap(sees, itertools.product(range(q_len), range(k_len)))))
    visible = visible.view(q_len, k_len) & arguments.get("key_mask", torch.tensor([[True]]))[:, None, None]

    def torch_attention(q, k, v, scale, bias=None, **_):
        mask = visible if bias is None else torch.where(visible & (bias > torch.finfo(bias.dtype).min), bias, -math.inf)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(1, 2)

    torch.testing.assert_close(evaluate(reference, arguments, d_out), evaluate(torch_attention, arguments, d_out))


def test_its_first_and_second_derivatives_match_finite_differences():
    case = Case(**EVERYTHING | {"heads": 2, "kv_heads": 1, "window": 2}, q_len=3, head_dim=2, padding=("left",))
    arguments, _ = case.build("cpu", torch.float64)
    names = ("q", "k", "v", "sinks", "bias")

    def function(*tensors):
        return reference(**arguments | dict(zip(names, tensors, strict=True)))

    inputs = [arguments[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("name", ["everything", "packed_everything", "bias_lowest", "sinks_with_no_key"])
def test_the_plain_attention_that_sets_the_tolerance_is_the_same_function(name):
    arguments, d_out = SMALL[name].build("cpu", torch.float64)
    assert_accurate(evaluate(plain_attention, arguments, d_out), arguments, d_out)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.0002), (torch.bfloat16, 1.03), (torch.float16, math.nan)]
)
@pytest.mark.parametrize("name", ["out", "d_q", "d_k", "d_v", "d_sinks", "d_bias"])
def test_the_judge_notices_a_small_error(name, dtype, factor):
    arguments, d_out = SMALL["everything"].build("cpu", dtype)
    results = evaluate(reference, arguments, d_out)
    with pytest.raises(AssertionError, match=name):
        assert_accurate(results | {name: results[name] * factor}, arguments, d_out)
