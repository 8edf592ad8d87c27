"""The loss on a linear head against float64, on each backend."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from optimum.attune.backends.kernels import loss_chunks
from optimum.attune.backends.registry import all_backends
from optimum.attune.backends.triton.loss import TritonLoss
from optimum.attune.ops._linear_cross_entropy import linear_cross_entropy
from tests.ops.targets import on_targets
from tests.patches.tiny import relative_error

on_backends = on_targets(lambda target: target.backend != "sdpa")
in_small_chunks = pytest.mark.usefixtures("_small_chunks")


def problem(device, dtype=torch.float32, tokens=21, width=16, vocabulary=75, ignore_index=-100, spread=0.5):
    hidden = torch.randn(tokens, width, device=device).to(dtype).requires_grad_()
    weight = (torch.randn(vocabulary, width, device=device) * spread).to(dtype).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[0], targets[-1], targets[1::3] = 0, vocabulary - 1, ignore_index
    return hidden, weight, targets


def plain(hidden, weight, targets, ignore_index=-100, softcap=None):
    logits = hidden @ weight.T
    logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    return cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, ignore_index=ignore_index
    )


def results(loss_of, hidden, weight, targets, upstream=1.0, **options):
    loss = loss_of(hidden, weight, targets, **options)
    return loss, *torch.autograd.grad(loss * upstream, (hidden, weight))


def errors(found, hidden, weight, targets, **options):
    exact = results(plain, *(x.detach().double().requires_grad_() for x in (hidden, weight)), targets, **options)
    return [relative_error(*pair) for pair in zip(found, exact, strict=True)]


def never_read(monkeypatch):
    for backend in (loss_chunks.ChunkedLoss, TritonLoss):
        monkeypatch.setattr(backend, "read_pays", lambda *arguments: False)


@in_small_chunks
@on_backends
@pytest.mark.parametrize("reads", [True, False], ids=["read", "no read"])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "ignore_index": 5, "upstream": -0.37}], ids=["plain", "all"])
def test_loss_and_gradients_match_float64(target, options, reads, monkeypatch):
    if not reads:
        never_read(monkeypatch)
    inputs = problem(target.device, ignore_index=options.get("ignore_index", -100))
    found = results(linear_cross_entropy, *inputs, **options, backend=target.backend)
    assert max(errors(found, *inputs, **options)) < 1e-5


@in_small_chunks
@on_backends
def test_a_long_row_of_huge_logits_and_strided_inputs(target):
    hidden, weight, targets = problem(target.device, tokens=6, width=8, vocabulary=8192 * 2 + 3, spread=10.0)
    inputs = hidden[::2, ::2], weight[:, ::2], targets[::2]
    assert max(errors(results(linear_cross_entropy, *inputs, backend=target.backend), *inputs)) < 1e-4


def assert_as_exact_as_torch(backend, inputs, **options):
    found = results(linear_cross_entropy, *inputs, **options, backend=backend)
    assert [x.dtype for x in found] == [torch.float32, inputs[0].dtype, inputs[1].dtype]
    ours, theirs = errors(found, *inputs, **options), errors(results(plain, *inputs, **options), *inputs, **options)
    assert ours[0] < max(2 * theirs[0], 1e-3)  # One scalar's error may be near zero by chance.
    assert ours[1] < 2 * theirs[1]
    assert ours[2] < 2 * theirs[2]


@in_small_chunks
@on_backends
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 0.3), (torch.float16, 2.0**16)], ids=["bf16", "fp16"])
def test_half_precision_is_as_exact_as_torch_over_many_chunks(target, dtype, scale):
    if target.interpreted and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16")
    inputs = problem(target.device, dtype, tokens=60 if target.interpreted else 600)
    assert_as_exact_as_torch(target.backend, inputs, upstream=scale)


@in_small_chunks
@on_backends
def test_a_float16_loss_scale_still_saves_small_probabilities(target):
    hidden = torch.ones(2, 1, dtype=torch.float16, device=target.device, requires_grad=True)
    weight = torch.tensor([[0.0], [-18.0]], dtype=torch.float16, device=target.device, requires_grad=True)
    targets = torch.zeros(2, dtype=torch.int64, device=target.device)
    d_weight = results(linear_cross_entropy, hidden, weight, targets, 2.0**15, backend=target.backend)[2]
    assert d_weight[1].item() == pytest.approx(2**15 * torch.e**-18, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [128_256, 50_257])
def test_a_real_vocabulary_in_real_chunks(vocabulary):
    inputs = problem("cuda", torch.bfloat16, tokens=9000, width=512, vocabulary=vocabulary, spread=0.1)
    found = results(linear_cross_entropy, *inputs)
    expected = results(plain, *(x.detach().float().requires_grad_() for x in inputs[:2]), inputs[2])
    assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 8e-3


@in_small_chunks
@on_backends
def test_autocast_computes_narrow_and_returns_wide_gradients(target):
    inputs = problem(target.device)
    with torch.autocast(target.device, torch.float16):
        found = results(linear_cross_entropy, *inputs, backend=target.backend)
    assert {x.dtype for x in found} == {torch.float32}
    assert 1e-5 < max(errors(found, *inputs)) < 3e-3


@in_small_chunks
@on_backends
def test_backward_twice_and_no_gradients_at_all(target):
    hidden, weight, targets = problem(target.device)
    loss = linear_cross_entropy(hidden, weight, targets, backend=target.backend)
    first = torch.autograd.grad(loss * 4, (hidden, weight), retain_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)
    for four_times, once in zip(first, torch.autograd.grad(loss, (hidden, weight)), strict=True):
        assert torch.equal(four_times, 4 * once)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(linear_cross_entropy(hidden, weight, targets, backend=target.backend), loss)


@in_small_chunks
@on_backends
@pytest.mark.parametrize("reads", [True, False], ids=["read", "no read"])
def test_with_every_token_ignored_the_gradients_are_zero(target, reads, monkeypatch):
    if not reads:
        never_read(monkeypatch)
    hidden, weight, targets = problem(target.device, tokens=4)
    loss, *gradients = results(linear_cross_entropy, hidden, weight, targets.fill_(-100), backend=target.backend)
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)
    assert linear_cross_entropy(hidden, weight, targets, divisor=7, backend=target.backend) == 0


@in_small_chunks
@on_backends
@pytest.mark.parametrize("stray", [75, -1])
def test_a_label_outside_the_vocabulary_is_never_scored(target, stray, monkeypatch):
    hidden, weight, targets = problem(target.device, tokens=4)
    targets[2] = stray
    if target != ("portable", "cuda"):
        with pytest.raises(IndexError, match=f"label {stray} "):
            linear_cross_entropy(hidden, weight, targets, backend=target.backend)
    if target.backend == "triton":
        never_read(monkeypatch)
        assert linear_cross_entropy(hidden, weight, targets, backend="triton").isnan()


@in_small_chunks
@pytest.mark.parametrize(("trained", "products"), [((True, True), 3), ((True, False), 2), ((False, False), 1)])
def test_only_wanted_gradients_of_scored_tokens_are_computed(trained, products):
    hidden, weight, targets = problem("cpu", tokens=24)
    for x, wanted in zip((hidden, weight), trained, strict=True):
        x.requires_grad_(wanted)
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_cross_entropy(hidden, weight, targets)
    shapes = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    assert len(shapes) == 2 * products  # 16 of the 24 tokens are scored: two chunks.
    assert [24, 75] not in [shape for event in profile.events() for shape in event.input_shapes]


@in_small_chunks
def test_the_plain_version_needs_no_values():
    hidden, weight, targets = (x.detach().to("meta") for x in problem("cpu"))
    backend = all_backends()["portable"]
    assert not backend.read_pays(targets, weight)
    found = loss_chunks._in_chunks(backend, [hidden, weight], targets, -100, 2.0, [True, True])
    assert [x.shape for x in found] == [(), hidden.shape, weight.shape]


@in_small_chunks
def test_one_compiled_graph_serves_every_length(device):
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((21, "default"), (10, "fail_on_recompile")):
        inputs = problem(device, tokens=tokens)
        with torch.compiler.set_stance(stance):
            assert max(errors(results(compiled, *inputs, upstream=3.0), *inputs, upstream=3.0)) < 1e-5


def test_few_logits_and_function_transforms_take_the_whole_matrix(device):
    hidden, weight, targets = inputs = problem(device)
    found = results(linear_cross_entropy, *inputs, softcap=2.0)
    assert max(errors(found, *inputs, softcap=2.0)) < 1e-5
    d_hidden = torch.func.grad(lambda x: linear_cross_entropy(x, weight, targets, softcap=2.0))(hidden.detach())
    torch.testing.assert_close(d_hidden, found[1])


def test_bad_arguments_are_named():
    hidden, weight, targets = problem("cpu")
    with pytest.raises(ValueError, match=r"\[21, 16\], \[75, 16\], \[20\]"):
        linear_cross_entropy(hidden, weight, targets[1:])
    with pytest.raises(TypeError, match="targets must have dtype"):
        linear_cross_entropy(hidden, weight, targets.float())
    with pytest.raises(TypeError, match="weight must have the dtype"):
        linear_cross_entropy(hidden, weight.half(), targets)
    with pytest.raises(ValueError, match="softcap must be positive"):
        linear_cross_entropy(hidden, weight, targets, softcap=0.0)


_COMPILE = """
import json, torch
from optimum.attune.backends.kernels.loss_chunks import Scoring
from optimum.attune.backends.triton.loss.kernel import score_rows
from tests.backends.triton.ahead_of_time import compiling

logits = torch.empty(4, 50_272, dtype=torch.bfloat16)[:, :50_257]
with compiling(90) as kernels:
    for rows, scoring in ((4, Scoring(-100, 30.0, 1.0)), (1, Scoring(1, 1.0, 1024.0))):
        score_rows(logits[:rows], torch.zeros(5, dtype=torch.int64)[-rows:], torch.empty(5)[-rows:], scoring)
print(json.dumps([[kernel.hash, "st.global.v4" in kernel.asm["ptx"]] for kernel in kernels]))
"""


def test_the_kernel_compiles_once_and_stores_whole_vectors():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", _COMPILE], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)
    assert first == second
    assert first[1]
