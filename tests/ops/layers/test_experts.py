"""The experts' kernels against the loop over experts in float64."""

import functools

import pytest
import torch

from optimum.attune.ops._experts import experts
from tests.ops.layers.accuracy import FLOAT, HALF, assert_accurate, results
from tests.patches.spies import HostReads
from tests.patches.tiny import relative_error


def problem(draw, tokens=9, count=5, width=24, inner=16, dtype=FLOAT, gated=True, biases=False):
    """Expert 1 gets no token."""
    wide = inner * (1 + gated)
    shapes = [(tokens, width), (tokens, 2), (count, wide, width), (count, width, inner)]
    inputs = [draw(*shape, dtype=dtype) for shape in shapes + [(count, wide), (count, width)] * biases]
    inputs[2].data /= width**0.5
    chosen = torch.rand(tokens, count).index_fill(1, torch.tensor([1]), -1).topk(2).indices
    return chosen.to(inputs[0].device), inputs


def choosing(chosen, transposed=False, **options):
    def function(x, shares, up, down, *biases, backend):
        if transposed:
            up, down = (it.mT.contiguous().mT for it in (up, down))
        return experts(x, chosen, shares, up, down, *biases, **{"activation": "silu", **options}, backend=backend)

    return function


def _clamped(hidden):
    return hidden[:, ::2].clamp(max=1.0).sigmoid() * (hidden[:, 1::2] + 1)


@pytest.mark.parametrize("dtype", [FLOAT, HALF, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"tokens": 150, "count": 3, "width": 136, "inner": 72}, {}),
        ({"tokens": 1, "width": 7, "inner": 3, "gated": False}, {"gated": False, "activation": "relu2"}),
        ({"biases": True}, {"transposed": True, "activation": _clamped}),
    ],
    ids=["usual", "several tiles", "odd and ungated", "biased with its own gate"],
)
def test_outputs_and_gradients(draw, sizes, options, dtype):
    chosen, inputs = problem(draw, dtype=dtype, **sizes)
    assert_accurate(choosing(chosen, **options), *inputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)
@pytest.mark.parametrize("biases", [False, True])
def test_an_idle_expert_and_an_absent_one_get_zeros(draw, dtype, biases):
    chosen, inputs = problem(draw, dtype=dtype, biases=biases)
    chosen[::2, 0] = 5
    spoilt = [torch.full_like(it, torch.nan) for it in inputs for _ in range(4)]
    del spoilt  # The allocator hands this memory out next.
    assert_accurate(choosing(chosen), *inputs)
    _, _, d_shares, *d_parameters = results(choosing(chosen), inputs, "triton")
    assert not d_shares[::2, 0].any()
    assert all(it[0].any() and not it[1].any() for it in d_parameters)


def test_no_host_read_and_the_same_bits_every_time(draw):
    chosen, inputs = problem(draw, dtype=HALF)
    first = results(choosing(chosen), inputs, "triton")
    with HostReads() as reads:
        choosing(chosen)(*inputs, backend="triton").sum().backward()
    assert reads.count == 0
    assert all(map(torch.equal, first, results(choosing(chosen), inputs, "triton")))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT, HALF], ids=str)
def test_a_cuda_graph_replays_another_routing(draw, dtype):
    chosen, inputs = problem(draw, dtype=dtype)
    with torch.no_grad():
        choosing(chosen)(*inputs, backend="triton")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = choosing(chosen)(*inputs, backend="triton")
        chosen.copy_((chosen + 1) % 5)
        graph.replay()
        assert relative_error(out, choosing(chosen)(*inputs, backend="reference")) < 2e-2


def test_a_compiler_crosses_it(draw):
    chosen, inputs = problem(draw)
    compiled = torch.compile(choosing(chosen), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results(compiled, inputs, "triton"), results(choosing(chosen), inputs, "triton"))


def test_autocast_narrows_the_products_and_not_the_result(draw, device):
    chosen, inputs = problem(draw)
    with torch.autocast(device.type, torch.float16):
        found = results(choosing(chosen), inputs, "triton")
    assert {it.dtype for it in found} == {torch.float32}
    assert 1e-5 < max(map(relative_error, found, results(choosing(chosen), inputs, "reference"))) < 5e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shares": torch.ones(3, 1)}, r"shares must have shape \[3, 2\]"),
        ({"gated": False}, r"up must have shape \[4, 5, 8\]"),
        ({"x": torch.ones(8)}, "x, chosen and down"),
        ({"activation": "mish"}, "activation must"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    sizes = {"x": (3, 8), "shares": (3, 2), "up": (4, 10, 8), "down": (4, 8, 5)}
    call = functools.partial(experts, chosen=torch.zeros(3, 2).long(), activation="silu")
    with pytest.raises(ValueError, match=message):
        call(**{name: torch.ones(size) for name, size in sizes.items()} | change)
