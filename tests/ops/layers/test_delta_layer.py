"""The convolution, the gated norm and the decoding step around the gated delta rule."""

import functools
import itertools
import math

import pytest
import torch
from torch.nn.functional import conv1d, silu

from optimum.attune.ops._delta_step import DeltaStep, delta_step
from optimum.attune.ops._gated_norm import gated_norm
from optimum.attune.ops._short_convolution import short_convolution
from tests.ops.layers.accuracy import FLOAT, HALF, assert_accurate, results
from tests.patches.tiny import relative_error

WIDTHS, BOUNDS = (6, 6, 20), [0, 2, 2, 3, 12]
both_precisions = pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)


def test_the_reference_is_a_convolution_of_each_document_alone():
    x, weight = torch.randn(1, 12, 32), torch.randn(32, 4)
    found = short_convolution(x, weight, widths=WIDTHS, cu_seqlens=torch.tensor(BOUNDS), backend="reference")
    pieces = [x[:, start:end].mT for start, end in itertools.pairwise(BOUNDS) if end > start]
    expected = [conv1d(it, weight[:, None], padding=3, groups=32)[..., :-3].mT for it in pieces]
    torch.testing.assert_close(torch.cat(found, dim=2), silu(torch.cat(expected, dim=1)))


@both_precisions
def test_convolution(draw, device, dtype):
    is_packed, (widths, tokens) = dtype == FLOAT, ((256, 256, 200), 150) if device.type == "cuda" else (WIDTHS, 12)
    cu_seqlens = torch.tensor([*BOUNDS[:-1], tokens], device=device) if is_packed else None
    x, weight = draw(2 - is_packed, tokens, sum(widths), dtype=dtype), draw(sum(widths), 3 + is_packed, dtype=dtype)
    assert_accurate(functools.partial(short_convolution, widths=widths, cu_seqlens=cu_seqlens), x, weight)


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_nan_stays_in_its_document(draw, device, backend):
    x = draw(1, 7, 3).detach().index_fill(1, torch.tensor([2], device=device), math.nan).requires_grad_()
    cu_seqlens = torch.tensor([0, 2, 3, 7], device=device)
    convolve = functools.partial(short_convolution, widths=(1, 1, 1), cu_seqlens=cu_seqlens)
    for found in results(convolve, [x, draw(3, 2).detach()], backend):
        assert found.isnan().any(dim=2)[0].tolist() == [token == 2 for token in range(7)]


@both_precisions
def test_gated_norm(draw, device, dtype):
    shape = (700, 16, 128) if device.type == "cuda" else (70, 24)
    norm = functools.partial(gated_norm, eps=0.01, activation="silu" if dtype == HALF else "sigmoid")
    assert_accurate(norm, draw(*shape, dtype=dtype), draw(*shape, dtype=dtype), draw(shape[-1]))


def test_the_kernels_are_operations_that_a_compiler_crosses(draw):
    def both(x, weight, scale, backend):
        q, k, _ = short_convolution(x, weight, widths=(2, 2, 1), backend=backend)
        return gated_norm(q, k, scale, eps=0.01, activation="silu", backend=backend)

    inputs, compiled = [draw(1, 3, 5), draw(5, 2), draw(2)], torch.compile(both, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, inputs, "triton"), results(both, inputs, "reference"))


def _step(draw, dtype, key_dim, value_dim):
    channels, values = 4 * key_dim + 4 * value_dim, 4 * value_dim
    shapes = [(2, 1, it) for it in (channels, values, 4, 4)] + [
        (channels, 4),
        (4,),
        (4,),
        (value_dim,),
        (2, channels, 4),
    ]
    step = DeltaStep(*[draw(*shape, dtype=dtype).detach() for shape in shapes], draw(2, 4, key_dim, value_dim).detach())
    step.a[0, 0, :2] = torch.tensor([-12.0, 90.0])
    return step


@both_precisions
def test_a_step_advances_both_states_in_place(draw, device, dtype):
    step = _step(draw, dtype, *((96, 192) if device.type == "cuda" else (6, 10)))
    wide, versions = DeltaStep(*[x.float().clone() for x in step]), [x._version for x in step]
    options = {"largest_beta": 2.0, "eps": 0.01, "activation": "silu"}
    found, expected = delta_step(step, **options, backend="triton"), delta_step(wide, **options, backend="reference")
    assert relative_error(found, expected) < max(1e-5, torch.finfo(found.dtype).eps / 2)
    assert torch.equal(step.window.float(), wide.window)
    assert relative_error(step.state, wide.state) < 1e-5
    assert [x._version > was for x, was in zip(step, versions, strict=True)] == [False] * 8 + [True] * 2


def test_a_step_leaves_states_that_it_cannot_advance(draw):
    step = _step(draw, FLOAT, 6, 10)
    changes = [{"state": step.state[:1]}, {"window": step.window.half()}, {"x": step.x.clone().requires_grad_()}]
    for change in changes:
        assert (
            delta_step(step._replace(**change), largest_beta=1.0, eps=0.1, activation="silu", backend="triton") is None
        )


def test_bad_arguments_are_named():
    x, weight = torch.zeros(1, 3, 6), torch.zeros(6, 4)
    with pytest.raises(ValueError, match="widths must be three sizes that add up to the 6 channels"):
        short_convolution(x, weight, widths=(2, 2, 3))
    with pytest.raises(ValueError, match=r"weight \[C, W\]"):
        short_convolution(x, weight.T, widths=(2, 2, 2))
    with pytest.raises(ValueError, match="gate must have the shape of x"):
        gated_norm(x, x[0], weight[:, 0], eps=0.1, activation="silu")
