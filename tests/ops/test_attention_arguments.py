"""Bad input gets one clear error that names the argument, before any backend sees it."""

import math

import numpy as np
import pytest
import torch

from optimum.attune import BackendError, ops
from optimum.attune.ops._attention import MAX_LENGTH

ones = torch.ones
HUGE = ones(1, 1, 2, 4).expand(1, MAX_LENGTH + 1, 2, 4)


def call(device="cpu", **changes):
    valid = {"q": ones(1, 8, 4, 4), "k": ones(1, 8, 2, 4), "v": ones(1, 8, 2, 4)}
    return ops.attention(**{name: x.to(device) for name, x in valid.items()} | changes)


# The argument at fault, its value, the error, and words of the message.
BAD = [
    ("q", None, TypeError, "must be a tensor"),
    ("q", np.ones((1, 8, 4, 4)), TypeError, "must be a tensor"),
    ("q", ones(1, 8, 4, 4, dtype=torch.int64), TypeError, "dtype"),
    ("q", ones(1, 8, 4, 4, dtype=torch.complex64), TypeError, "dtype"),
    ("q", ones(1, 8, 4, 4).to_sparse(), TypeError, "dense"),
    ("q", ones(8, 4, 4), ValueError, "[B, T, H, D]"),
    ("q", ones(1, 1, 8, 4, 4), ValueError, "[B, T, H, D]"),
    ("q", ones(1, 8, 0, 4), ValueError, "at least 1"),
    ("q", ones(1, 8, 4, 0), ValueError, "at least 1"),
    ("q", HUGE, ValueError, "limit"),
    ("k", ones(1, 8, 2, 4).half(), TypeError, "dtype of q"),
    ("k", ones(1, 8, 2, 4, device="meta"), ValueError, "device"),
    ("k", ones(2, 8, 2, 4), ValueError, "batch"),
    ("k", ones(1, 8, 2, 5), ValueError, "head size"),
    ("k", HUGE, ValueError, "limit"),
    ("v", [1.0], TypeError, "must be a tensor"),
    ("v", ones(1, 8, 2, 4).double(), TypeError, "dtype of q"),
    ("v", ones(1, 8, 2, 4, device="meta"), ValueError, "device"),
    ("v", ones(1, 7, 2, 4), ValueError, "length"),
    ("v", ones(1, 8, 4, 4), ValueError, "heads"),
    ("causal", 1, TypeError, "True or False"),
    ("causal", torch.tensor(True), TypeError, "True or False"),
    ("scale", torch.tensor(0.5), TypeError, "not a tensor"),
    ("scale", "0.5", TypeError, "Python float"),
    ("scale", True, TypeError, "Python float"),
    ("scale", math.nan, ValueError, "finite"),
    ("scale", math.inf, ValueError, "finite"),
    ("scale", 10**40, ValueError, "finite"),
    ("scale", -math.inf, ValueError, "finite"),
    ("dropout", None, TypeError, "Python float"),
    ("dropout", -0.1, ValueError, "between 0 and 1"),
    ("dropout", 1.1, ValueError, "between 0 and 1"),
    ("dropout", math.nan, ValueError, "finite"),
    ("softcap", 0.0, ValueError, "positive"),
    ("softcap", 1e-50, ValueError, "from 1e-6"),
    ("softcap", 3e38, ValueError, "to 1e30"),
    ("softcap", -1.0, ValueError, "positive"),
    ("softcap", math.inf, ValueError, "finite"),
    ("softcap", torch.tensor(30.0), TypeError, "not a tensor"),
    ("window", 0, ValueError, "at least 1"),
    ("window", -1, ValueError, "at least 1"),
    ("window", 2.0, TypeError, "int"),
    ("window", True, TypeError, "int"),
    ("window", (4, 0), TypeError, "int"),
    ("window", torch.tensor(4), TypeError, "int"),
    ("key_mask", ones(1, 8), TypeError, "torch.bool"),
    ("key_mask", ones(1, 8).long(), TypeError, "torch.bool"),
    ("key_mask", ones(8).bool(), ValueError, "[B, Tk]"),
    ("key_mask", ones(1, 7).bool(), ValueError, "[B, Tk]"),
    ("key_mask", ones(1, 1, 8, 8).bool(), ValueError, "[B, Tk]"),
    ("key_mask", ones(1, 8, device="meta").bool(), ValueError, "device"),
    ("cu_seqlens", [0, 8], TypeError, "must be a tensor"),
    ("cu_seqlens", torch.tensor([0.0, 8.0]), TypeError, "dtype"),
    ("cu_seqlens", torch.tensor([[0, 8]]), ValueError, "[N + 1]"),
    ("cu_seqlens", torch.tensor([0]), ValueError, "[N + 1]"),
    ("cu_seqlens", torch.tensor([0, 8], device="meta"), ValueError, "device"),
    ("sinks", 0.0, TypeError, "must be a tensor"),
    ("sinks", ones(2), ValueError, "[H]"),
    ("sinks", ones(4, 1), ValueError, "[H]"),
    ("sinks", ones(4).long(), TypeError, "dtype"),
    ("sinks", ones(4, device="meta"), ValueError, "device"),
    ("bias", ones(8, 8).bool(), TypeError, "dtype"),
    ("bias", ones(8, 7), ValueError, "broadcast"),
    ("bias", ones(2, 8, 8), ValueError, "broadcast"),
    ("bias", ones(2, 4, 8, 8), ValueError, "broadcast"),
    ("bias", ones(1, 1, 4, 8, 8), ValueError, "broadcast"),
    ("bias", ones(8, 8, device="meta"), ValueError, "device"),
    ("backend", "flash", BackendError, "unknown backend 'flash'"),
    ("backend", "", BackendError, "unknown backend"),
    ("backend", ["cpu"], BackendError, "unknown backend"),
]


@pytest.mark.parametrize(("name", "value", "error", "words"), BAD, ids=[f"{row[0]}-{n}" for n, row in enumerate(BAD)])
def test_the_error_starts_with_the_argument(name, value, error, words):
    with pytest.raises(error, match=rf"^{name}\b") as raised:
        call(**{name: value})
    assert words in str(raised.value)


def test_heads_that_do_not_divide_hint_at_the_layout():
    with pytest.raises(ValueError, match=r"^k has 3 heads.*\[B, T, H, D\]"):
        call(k=ones(1, 8, 3, 4), v=ones(1, 8, 3, 4))


def test_a_nested_tensor_is_refused():
    with pytest.raises(TypeError, match=r"^q .*nested"):
        call(q=torch.nested.nested_tensor([ones(8, 4, 4)], layout=torch.jagged))


@pytest.mark.parametrize(
    "bounds", [[1, 8], [0, 7], [0, 9], [-1, 8], [0, 5, 3, 8], [0, -2, 8], [0, 2**32 + 3, 8], [3, 5]]
)
def test_malformed_boundaries_are_refused(bounds, device):
    with pytest.raises(ValueError, match=r"^cu_seqlens must"):
        call(device, cu_seqlens=torch.tensor(bounds, device=device))


def test_boundaries_are_checked_again_after_an_edit_or_with_other_tokens(device):
    bounds = torch.tensor([0, 3, 8], device=device)
    call(device, cu_seqlens=bounds, backend="portable")
    with pytest.raises(ValueError, match=r"^cu_seqlens must run"):
        ops.attention(*[ones(1, 5, 2, 4, device=device)] * 3, cu_seqlens=bounds)
    bounds[1] = 100
    with pytest.raises(ValueError, match=r"^cu_seqlens must not decrease"):
        call(device, cu_seqlens=bounds)


def test_packing_needs_one_row_of_self_attention():
    bounds = torch.tensor([0, 8])
    with pytest.raises(ValueError, match=r"^cu_seqlens needs a batch of 1"):
        ops.attention(*[ones(2, 8, 2, 4)] * 3, cu_seqlens=bounds)
    with pytest.raises(ValueError, match=r"^cu_seqlens needs as many queries as keys"):
        call(q=ones(1, 3, 4, 4), cu_seqlens=bounds)


def test_numbers_may_be_ints_or_numpy_scalars():
    q = torch.randn(1, 8, 2, 4)
    expected = ops.attention(q, q, q, scale=1.0, softcap=2.0, window=3)
    for scale, softcap, window in ((1, 2, 3), (np.float32(1), np.float64(2), np.int64(3))):
        assert torch.equal(ops.attention(q, q, q, scale=scale, softcap=softcap, window=window, dropout=0), expected)
