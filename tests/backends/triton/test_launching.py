"""What only a real launch can show."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from optimum.attune import ops
from optimum.attune.ops import _attention

pytestmark = pytest.mark.gpu


def _inputs(tokens, head_dim=128):
    return [torch.randn(1, tokens, 4, head_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]


def _step(inputs, **options):
    out = ops.attention(*inputs, causal=True, backend="triton", **options)
    return [out, *torch.autograd.grad(out, inputs, out)]


def test_backward_can_be_the_first_work_of_autograds_thread():
    script = (
        "import torch; from optimum.attune import ops\n"
        "q = torch.randn(1, 200, 4, 128, device='cuda', dtype=torch.bfloat16, requires_grad=True)\n"
        "out = ops.attention(q, q, q, causal=True, backend='triton')\n"
        "assert torch.autograd.grad(out, q, out)[0].isfinite().all()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env={**os.environ, "TRITON_INTERPRET": "0"})


@pytest.mark.parametrize("keys", [70, 5000])
def test_a_repeated_decoding_call_takes_the_short_way_to_the_same_result(keys, monkeypatch):
    layers = [[torch.randn(2, 4, it, 64, device="cuda").transpose(1, 2) for it in (1, keys, keys)] for _ in range(2)]
    layers.append(
        [torch.randn(it.numel() + 1, device="cuda")[1:].as_strided(it.shape, it.stride()) for it in layers[0]]
    )
    monkeypatch.setattr(_attention, "_attention", checked := mock.Mock(wraps=_attention._attention))
    found = [ops.attention(*it, backend="triton") for it in layers]
    assert checked.call_count == 2  # The last layer's tensors are not aligned.
    for out, tensors in zip(found, layers, strict=True):
        assert out.is_contiguous()
        torch.testing.assert_close(out, ops.attention(*tensors, backend="reference"), rtol=1e-4, atol=1e-5)


def test_new_lengths_and_scales_compile_nothing(monkeypatch):
    import triton

    _step(_inputs(64))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    for tokens, scale in ((17, 0.1), (128, 1.0), (1001, 0.03)):
        _step(_inputs(tokens), scale=scale)
    assert not compiled
    _step(_inputs(64, head_dim=8))
    assert compiled


@pytest.mark.parametrize("bounds", [[0, 900, 100, 300], [-50, 10, 20, 2**31 - 1], [7, 7, 7, 7], [300, 200, 100, 0]])
def test_a_replayed_graph_keeps_unchecked_boundaries_inside_the_tensors(bounds):
    """No host can check `cu_seqlens` at replay, so the kernels must bound it themselves."""
    inputs = _inputs(300)
    good = torch.tensor([0, 100, 100, 300], device="cuda", dtype=torch.int32)
    cu_seqlens = good.clone()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = [x.detach() for x in _step(inputs, cu_seqlens=cu_seqlens)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = _step(inputs, cu_seqlens=cu_seqlens)
    for values in (good.new_tensor(bounds), good):
        cu_seqlens.copy_(values)
        graph.replay()
    assert all(map(torch.equal, results, expected))
