"""The norm, the rotary embedding and the gated activation against their definitions in float64."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune import BackendError
from optimum.attune.ops._glu import glu
from optimum.attune.ops._layer_norm import layer_norm
from optimum.attune.ops._rms_norm import rms_norm
from optimum.attune.ops._rotary import RotaryStyle, rotary
from tests.ops.layers.accuracy import FLOAT, HALF, assert_accurate, results
from tests.patches.tiny import relative_error


@pytest.mark.parametrize(
    ("shape", "dtype", "weight", "residual", "unit_offset"),
    [
        ((3, 11, 60), FLOAT, FLOAT, None, False),
        ((2, 2, 2048), HALF, HALF, HALF, False),
        ((1, 3, 2304), HALF, HALF, None, True),
        ((1, 1, 576), FLOAT, FLOAT, FLOAT, True),
        ((2, 7, 3, 128), HALF, FLOAT, None, False),
        ((5, 96), HALF, FLOAT, FLOAT, False),
    ],
)
def test_norm(draw, shape, dtype, weight, residual, unit_offset):
    inputs = [draw(*shape, dtype=dtype), draw(shape[-1], dtype=weight)]
    inputs += [draw(*shape, dtype=residual)] if residual else []
    assert_accurate(functools.partial(rms_norm, eps=1e-2, unit_offset=unit_offset), *inputs)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight", "has_bias", "residual"),
    [
        ((3, 11, 60), FLOAT, FLOAT, True, FLOAT),
        ((5, 768), HALF, HALF, False, None),
        ((5, 96), HALF, FLOAT, True, FLOAT),
    ],
)
def test_layer_norm(draw, shape, dtype, weight, has_bias, residual):
    def function(x, scale, *others, backend):
        return layer_norm(
            x, scale, others[0] if has_bias else None, others[-1] if residual else None, eps=1e-2, backend=backend
        )

    inputs = [draw(*shape, dtype=dtype), *(draw(shape[-1], dtype=weight) for _ in range(1 + has_bias))]
    inputs[0].data += 3
    assert_accurate(function, *inputs, *([draw(*shape, dtype=residual)] if residual else []))


def test_layer_norm_is_torchs_also_with_a_frozen_weight(draw):
    x, weight, bias = draw(4, 24), draw(24).detach(), draw(24)
    ours = results(
        lambda *inputs, backend: layer_norm(*inputs, eps=0.1, backend=backend)[0], [x, weight, bias], "triton"
    )
    theirs = results(lambda x, *rest, backend: torch.layer_norm(x, (24,), *rest, 0.1), [x, weight, bias], None)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tables", "width"), [("channels", 12), ("pairs", 6), ("first half", 12), ("pairs", 8)])
def test_rotary_styles(draw, interleaved, tables, width):
    function = functools.partial(rotary, style=RotaryStyle(interleaved, tables, keeps_dtype=True))
    inputs = draw(2, 3, 2, 16, dtype=HALF), draw(2, 1, 2, 16, dtype=HALF), *(draw(2, 2, width).detach() for _ in "cs")
    assert_accurate(function, *inputs)
    assert function(*inputs, backend="triton")[0].dtype == inputs[0].dtype


@pytest.mark.parametrize("activation", ["gelu", "relu", "relu2"])
def test_plain_activations(draw, activation):
    def function(x, down, backend):
        return glu(x, None, down, activation=activation, gated=False, backend=backend)

    assert_accurate(function, draw(3, 37), draw(8, 37))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("activation", ["relu", "relu2"])
def test_relu_hides_minus_infinity_and_shows_nan(draw, activation):
    x = draw(2).detach().copy_(torch.tensor([-torch.inf, torch.nan]))
    assert str(glu(x, activation=activation, gated=False, backend="triton").tolist()) == "[0.0, nan]"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_norm_with_a_frozen_weight_no_epsilon_and_a_strided_input(draw):
    def function(x, weight, backend):
        return rms_norm(x[:, 1:25], weight, eps=0.0, backend=backend)[0]

    assert_accurate(function, draw(5, 31), draw(24).detach())
    assert_accurate(function, draw(5, 31), draw(24))


def test_the_weight_gradient_is_the_same_every_time(draw, device):
    inputs = draw(4096 if device.type == "cuda" else 18, 2048), draw(2048)
    function = functools.partial(rms_norm, eps=1e-6)
    first, second, plain = (results(function, inputs, backend) for backend in ("triton", "triton", "reference"))
    assert torch.equal(first[-1], second[-1])
    assert max(map(relative_error, first, plain)) < 1e-5


@pytest.mark.parametrize("unit_offset", [False, True])
def test_each_norm_rounds_where_its_family_does(draw, unit_offset):
    x, weight = draw(8, 256, dtype=HALF), draw(256, dtype=HALF)
    unit = torch.nn.functional.rms_norm(x.float(), (256,), eps=1e-6)
    scale = weight.float() + unit_offset
    early, late = (unit.to(x.dtype) * scale).to(x.dtype), (unit * scale).to(x.dtype)
    out = rms_norm(x, weight, eps=1e-6, unit_offset=unit_offset, backend="triton")[0]
    right, wrong = (late, early) if unit_offset else (early, late)
    assert (out != right).float().mean() < 0.01 < (out != wrong).float().mean()


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim", "turned", "table_batch", "dtype", "table_dtype"),
    [
        (2, 3, (32, 8), 64, 64, 1, HALF, HALF),
        (2, 3, (9, 3), 60, 60, 2, FLOAT, FLOAT),
        (3, 1, (40, 1), 128, 96, 3, HALF, FLOAT),
        (1, 1, (2, 2), 6, 2, 1, FLOAT, FLOAT),
    ],
)
@pytest.mark.parametrize("layout", ["joined", "heads_first"])
def test_rotary(draw, layout, batch, tokens, heads, dim, turned, table_batch, dtype, table_dtype):
    def function(joined, cos, sin, backend):
        q, k, _ = joined.transpose(1, 2).split([*heads, 1], dim=1)
        if layout == "heads_first":
            q, k = q.contiguous(), k.contiguous()
        return rotary(q, k, cos, sin, backend=backend)

    joined = draw(batch, tokens, sum(heads) + 1, dim, dtype=dtype)
    joined.data[:, :, -1] = torch.nan
    assert_accurate(function, joined, *(draw(table_batch, tokens, turned, dtype=table_dtype).detach() for _ in "cs"))


@pytest.mark.parametrize(
    ("activation", "width", "dtype"), [("silu", 1040, HALF), ("gelu_tanh", 37, FLOAT), ("gelu", 48, FLOAT)]
)
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("projected", [False, True])
def test_glu(draw, activation, width, dtype, joined, projected):
    def function(gate, *others, backend):
        up, down = None if joined else others[0], others[-1] if projected else None
        return glu(3 * gate, up, down, activation=activation, backend=backend).mul_(1.0)

    inputs = [draw(1, 2, 2 * width, dtype=dtype)] if joined else [draw(1, 2, width, dtype=dtype) for _ in "gu"]
    assert_accurate(function, *inputs, *[draw(16, width, dtype=dtype)] * projected)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
def test_glu_far_from_zero(draw, device, activation):
    gate = torch.tensor([-6e4, -200, -20, 0, 20, 200, 6e4], device=device, requires_grad=True)
    assert_accurate(functools.partial(glu, activation=activation), gate, draw(7))


def test_a_projected_glu_keeps_only_its_inputs(draw):
    inputs = draw(4, 32), draw(4, 32), draw(8, 32)
    out = glu(*inputs, activation="silu", backend="triton")
    assert [x.data_ptr() for x in out.grad_fn.saved_tensors] == [x.data_ptr() for x in inputs]


def all_three(x, weight, cos, down, backend):
    normed, stream = rms_norm(x, weight, x.sin(), eps=1e-6, backend=backend)
    q, k = rotary(normed.transpose(1, 2), stream.transpose(1, 2), cos, cos.flip(-1), backend=backend)
    return glu(rms_norm(q, weight, eps=1e-6, backend=backend)[0], k, down, activation="silu", backend=backend)


def inputs_of_all_three(draw, tokens=3):
    return draw(1, tokens, 2, 8), draw(8), draw(1, tokens, 8).detach(), draw(4, 8)


def test_a_compiler_crosses_them_once_for_all_lengths(draw):
    compiled = torch.compile(all_three, backend="aot_eager", fullgraph=True)
    for tokens in (3, 5):
        inputs = inputs_of_all_three(draw, tokens)
        torch._dynamo.mark_dynamic(inputs[0], 1)
        torch._dynamo.mark_dynamic(inputs[2], 1)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 3):
            found = results(compiled, inputs, "triton")
        torch.testing.assert_close(found, results(all_three, inputs, "triton"))


def test_a_dispatch_mode_may_watch_the_backward_pass_alone(draw):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.name())
            return op(*args, **(kwargs or {}))

    seen, inputs = set(), inputs_of_all_three(draw)
    loss, leaves = all_three(*inputs, "triton").sum(), [x for x in inputs if x.requires_grad]
    expected = torch.autograd.grad(loss, leaves, retain_graph=True)
    with Watcher():
        found = torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(found, expected)
    assert {"attune::norm_backward", "attune::rotary_forward", "attune::glu_backward"} <= seen


def test_a_second_derivative_is_refused(draw):
    inputs = inputs_of_all_three(draw)
    (first,) = torch.autograd.grad(all_three(*inputs, "triton").sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()


def test_no_tokens(draw):
    out, d_x, d_weight, _ = results(all_three, inputs_of_all_three(draw, tokens=0), "triton")
    assert (out.shape, d_x.shape, d_weight.abs().sum()) == ((1, 2, 0, 4), (1, 0, 2, 8), 0)


@pytest.mark.gpu
def test_a_cuda_graph_replays_one_token(draw):
    inputs = inputs_of_all_three(draw, tokens=1)
    with torch.no_grad():
        all_three(*inputs, "triton")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = all_three(*inputs, "triton")
        inputs[0].normal_()
        graph.replay()
        assert relative_error(out, all_three(*inputs, "reference")) < 1e-5


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    x = torch.zeros(2**20 + 2, 2048, dtype=torch.bfloat16, device=device)
    x[-2:].normal_()
    cos = x[-1, :64].expand(1, len(x), 64)

    def turned(x, backend):
        q = x.view(1, -1, 32, 64).transpose(1, 2)
        return rotary(q, q[:, :1], cos[:, : len(x)], cos[:, : len(x)], backend=backend)[0][0].transpose(0, 1)

    for function in (
        lambda rows, backend: rms_norm(rows, x[-1], eps=1e-6, backend=backend)[0],
        lambda rows, backend: glu(rows, rows, activation="silu", backend=backend),
        turned,
    ):
        assert relative_error(function(x, "triton")[-2:], function(x[-2:], "reference")) < 1e-2


X, TABLE = torch.ones(2, 3, 4, 8), torch.ones(1, 4, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rms_norm(X, torch.ones(4), eps=0.1), ValueError, "weight must"),
        (lambda: rms_norm(X, torch.ones(8), X[0], eps=0.1), ValueError, "residual must"),
        (lambda: rms_norm(X.long(), torch.ones(8), eps=0.1), TypeError, "x must have dtype"),
        (lambda: rms_norm(X, torch.ones(8, device="meta"), eps=0.1), ValueError, "weight is on device"),
        (lambda: rms_norm(torch.ones(2**15), torch.ones(2**15), eps=0.1, backend="triton"), BackendError, "16384"),
        (lambda: rotary(X, X[:1], TABLE, TABLE), ValueError, "differ in H at most"),
        (lambda: rotary(X, X, TABLE[:, :3], TABLE[:, :3]), ValueError, "cos must have shape"),
        (lambda: rotary(X, X, TABLE[..., :3], TABLE[..., :3]), ValueError, "even number"),
        (lambda: rotary(X, X, TABLE, TABLE.clone().requires_grad_()), ValueError, "no gradient"),
        (lambda: glu(X, X[0], activation="silu"), ValueError, "up must"),
        (lambda: glu(X[..., :3], activation="silu"), ValueError, "even size"),
        (lambda: glu(X, None, torch.ones(2, 8), activation="silu"), ValueError, r"down must be \[N, 4\]"),
        (lambda: glu(X, activation="mish"), ValueError, "activation must"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(3, 2, 20), (1300, 70)])
def test_column_sums(shape, draw):
    from optimum.attune.backends.triton.layers.sums import column_sums

    x = draw(*shape).detach()
    torch.testing.assert_close(column_sums(x, torch.float32), x.double().sum(0).float(), rtol=1e-4, atol=1e-4)
