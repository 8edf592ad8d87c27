"""torch.func and forward-mode derivatives, which a kernel would silently miss."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

from optimum.attune import BackendError, ops
from tests.ops.targets import on_targets, usual_dtype


def _self_attention(x, backend=None):
    return ops.attention(x, x, x, causal=True, backend=backend)


def test_forward_mode_matches_finite_differences(device):
    x, direction = torch.randn(2, 1, 9, 2, 8, device=device, dtype=torch.float64)
    expected = (_self_attention(x + 1e-6 * direction) - _self_attention(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(_self_attention, (x,), (direction,))[1], expected)
    with forward_ad.dual_level():
        out = _self_attention(forward_ad.make_dual(x, direction))
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, expected)


def test_per_sample_gradients_match_autograd(device):
    samples = torch.randn(3, 1, 9, 2, 8, device=device, dtype=torch.float64, requires_grad=True)
    found = torch.vmap(torch.func.grad(lambda x: _self_attention(x).square().sum()))(samples.detach())
    (expected,) = torch.autograd.grad(_self_attention(samples[:, 0]).square().sum(), samples)
    torch.testing.assert_close(found, expected)


@on_targets()
def test_a_kernel_asked_for_by_name_refuses(target):
    x = torch.randn(1, 9, 2, 8, device=target.device, dtype=usual_dtype(target))
    with pytest.raises(BackendError, match="forward-mode"):
        torch.func.jvp(functools.partial(_self_attention, backend=target.backend), (x,), (x,))
