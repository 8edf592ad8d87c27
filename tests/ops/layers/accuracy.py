"""Holds a kernel to its reference in float64."""

import torch

from tests.patches.tiny import relative_error

FLOAT, HALF = torch.float32, "half"


def results(function, inputs, backend):
    """The outputs, then every gradient."""
    outputs = function(*inputs, backend=backend)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    before = [x.detach().clone() for x in (*inputs, *seeds)]
    found = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], seeds)
    for x, was in zip((*inputs, *seeds), before, strict=True):
        assert torch.equal(x.nan_to_num(), was.nan_to_num()), "the caller's tensor was written"
    return [*outputs, *found]


def assert_accurate(function, *inputs):
    """In half precision the limit is twice the error of plain PyTorch."""
    exact = results(function, [x.detach().double().requires_grad_(x.requires_grad) for x in inputs], "reference")
    plain, fused = (results(function, inputs, backend) for backend in ("reference", "triton"))
    for ours, theirs, truth in zip(fused, plain, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert relative_error(ours, truth) <= max(1e-5, 2 * relative_error(theirs, truth))
    with torch.no_grad():
        alone = function(*inputs, backend="triton")
    assert torch.equal(alone[0] if isinstance(alone, tuple) else alone, fused[0])
