"""The short way through a plain call gives what `ops.attention` gives, on the backend that it would choose."""

import itertools

import pytest
import torch

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.ops._attention_step import attention_step
from tests.patches.tiny import relative_error


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 5), (5, 5), (128, 128)])
def test_a_step_equals_the_reference(q_len, k_len, device, monkeypatch):
    torch.manual_seed(0)
    asked, select = [], registry.select
    monkeypatch.setattr(registry, "select", lambda *it: asked.append((it[0], set(it[1]) - {""})) or select(*it))
    mask = (torch.rand(3, k_len + 1, device=device) < torch.tensor([[1.0], [0.5], [0.0]], device=device))[:, 1:]
    for kv_heads, key_mask, causal, trains in itertools.product((2, 4), (None, mask), (True, False), (True, False)):
        q = torch.randn(3, q_len, 4, 16, device=device, requires_grad=trains)
        k, v = torch.randn(2, 3, k_len, kv_heads, 16, device=device)
        tensors = [x.transpose(1, 2) for x in (q, k, v)]
        out = attention_step(*tensors, causal, 0.3, key_mask, None, None)(*tensors)
        expected = attune.ops.attention(q, k, v, causal=causal, scale=0.3, key_mask=key_mask, backend="reference")
        assert asked[-2] == asked[-1]
        assert out.is_contiguous()
        assert relative_error(out, expected) < 1e-4
        if trains:
            assert relative_error(*(torch.autograd.grad(x.sin().sum(), q)[0] for x in (out, expected))) < 1e-4


def test_a_packed_step_keeps_its_sequences_apart(device, monkeypatch):
    torch.manual_seed(0)
    asked, select = [], registry.select
    monkeypatch.setattr(registry, "select", lambda *it: asked.append((it[0], set(it[1]) - {""})) or select(*it))
    q, k, v = torch.randn(3, 1, 20, 2, 16, device=device)
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    bounds = torch.tensor([0, 7, 7, 20], device=device)
    out = attention_step(*tensors, True, 0.3, None, bounds, None)(*tensors)
    expected = attune.ops.attention(q, k, v, causal=True, scale=0.3, cu_seqlens=bounds, backend="reference")
    assert asked[-2] == asked[-1]
    assert relative_error(out, expected) < 1e-4
    with pytest.raises(ValueError, match="cu_seqlens must run from 0 to the token count 20"):
        attention_step(*tensors, True, 0.3, None, bounds[:-1], None)


def test_a_call_that_is_wrong_or_unusual_is_left_to_the_operation():
    q, k = torch.ones(1, 4, 1, 8), torch.ones(1, 2, 5, 8)
    for key, value, scale in ((k, k, None), (k, k, -1.0), (k, k.double(), 1.0), (k, k[..., :4], 1.0)):
        assert attention_step(q, key, value, False, scale, None, None, None) is None
    with torch.autocast("cpu"):
        assert attention_step(q, k, k, False, 1.0, None, None, None) is None
