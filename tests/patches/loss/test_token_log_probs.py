"""Token log-probabilities against their definition in float64, on each backend."""

import pytest
import torch

from optimum.attune.backends.kernels import token_scores
from optimum.attune.ops._token_log_probs import token_log_probs
from tests.ops.targets import on_targets
from tests.patches.tiny import relative_error

pytestmark = pytest.mark.usefixtures("_small_chunks")
on_backends = on_targets(lambda target: target.backend != "sdpa")
EVERYTHING = {"scale": 0.7, "softcap": 3.0, "temperature": 0.8}


def problem(device, dtype=torch.float32, tokens=11, width=16, vocabulary=75, bias=False):
    shapes = [(tokens, width), (vocabulary, width), *[(vocabulary,)] * bias]
    tensors = [(torch.randn(shape, device=device) * 0.7).to(dtype).requires_grad_() for shape in shapes]
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[0], targets[1], targets[2] = 0, vocabulary - 1, (tensors[0][2] @ tensors[1].T).argmax()
    return tensors, targets


def results(tensors, targets, backend, uses=("log_probs",), **options):
    scores = token_log_probs(*tensors[:2], targets, *tensors[2:], **options, backend=backend)
    factors = torch.linspace(-1, 2, len(targets), device=targets.device).index_fill(0, targets.new_tensor([3]), 0)
    loss = sum((getattr(scores, name) * factors.roll(at)).sum() for at, name in enumerate(uses))
    return [*scores[:3], *torch.autograd.grad(loss, [it for it in tensors if it.requires_grad])], scores.is_top1


def errors(tensors, targets, backend, **options):
    found, is_top1 = results(tensors, targets, backend, **options)
    exact = [it.detach().double().requires_grad_(it.requires_grad) for it in tensors]
    expected, expected_top1 = results(exact, targets, "reference", **options)
    assert tensors[0].dtype != torch.float32 or torch.equal(is_top1, expected_top1)
    return list(map(relative_error, found, expected))


@on_backends
@pytest.mark.parametrize("route", ["kept", "computed again", "frozen"])
@pytest.mark.parametrize(
    ("bias", "options"), [(False, {}), (True, EVERYTHING), (True, {"uses": ("log_probs", "entropy"), **EVERYTHING})]
)
def test_results_and_gradients(target, route, bias, options, monkeypatch):
    monkeypatch.setattr(token_scores, "_KEPT_TOKENS", 0 if route == "computed again" else 4)
    tensors, targets = problem(target.device, bias=bias)
    for parameter in tensors[1:]:
        parameter.requires_grad_(route != "frozen")
    assert max(errors(tensors, targets, target.backend, **options)) < 1e-5


@on_backends
def test_half_precision_on_a_long_row(target):
    dtype = torch.float16 if target.interpreted else torch.bfloat16
    tensors, targets = problem(target.device, dtype, tokens=4, vocabulary=8192 * 2 + 3)
    ours, plain = (errors(tensors, targets, backend) for backend in (target.backend, "reference"))
    assert all(found <= 2 * limit for found, limit in zip(ours, plain, strict=True))


@on_backends
def test_of_equal_logits_the_first_is_the_top_one(target):
    hidden, weight = torch.ones(3, 8, device=target.device), torch.ones(20, 8, device=target.device)
    weight[0] = 0
    scores = token_log_probs(hidden, weight, torch.arange(3, device=target.device), backend=target.backend)
    assert scores.is_top1.tolist() == [False, True, False]


def test_a_frozen_head_keeps_no_logits_and_no_tokens_give_zeros():
    (hidden, weight), targets = problem("cpu", vocabulary=999)
    scores = token_log_probs(hidden, weight.detach(), targets)
    saved = scores.log_probs.grad_fn.saved_tensors
    assert [it.numel() for it in saved if it is not None and it.numel() >= 11 * 999] == [weight.numel()]
    token_log_probs(hidden[:0], weight, targets[:0]).log_probs.sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"), [({"temperature": 0}, "temperature"), ({"bias": torch.ones(2)}, "bias")]
)
def test_a_bad_argument_is_named(options, message):
    tensors, targets = problem("cpu")
    with pytest.raises(ValueError, match=message):
        token_log_probs(*tensors, targets, **options)
