import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimum.attune.diagnostics.non_finite import first_non_finite


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[0.0, 1.0], [2.0, 3.0]]))
        self.function = function

    def forward(self, x):
        return self.function(x * self.weight)


def origin(function, device, value=1.0, run=lambda model, x: model(x)):
    model = nn.Sequential(nn.Identity(), Applies(function)).to(device)
    x = torch.full((2, 2), value, device=device, requires_grad=True)

    def step():
        loss = run(model, x).sum()
        loss.backward()
        return loss

    return first_non_finite(model, step)


def upper(x):
    return torch.ones_like(x, dtype=torch.bool).triu(1)


def masked_softmax(x):
    return x.masked_fill(upper(x), -math.inf).softmax(-1)


def logged_mask(x):
    return (x + (~upper(x)).float().log()).softmax(-1)


def filled_later(x):
    out = torch.empty(3, 2, device=x.device)
    out.numpy(force=True)[:] = math.nan
    out[:2] = x
    return (out * 2)[:2]


def absorbed_overflow(x):
    return x + torch.sigmoid((x.detach() * 100).exp())


@pytest.mark.parametrize("function", [masked_softmax, logged_mask, filled_later, absorbed_overflow])
def test_values_that_reach_nothing_are_no_fault(function, device):
    assert origin(function, device) is None


def overflow_after_a_mask(x):
    y = masked_softmax(x)
    return (y * 100).exp()


def overflow_beside_a_mask(x):
    y = (x * 100).masked_fill(upper(x), -math.inf)
    return y.exp()


def overflow_masked_too_late(x):
    y = (x * 100).exp()
    return torch.where(x < 0.5, y, 0.0)


def overflow_in_place(x):
    y = x * 100
    y.exp_()
    return y - y


def whole_row_masked(x):
    y = x.masked_fill(x > 1.5, -math.inf)
    return y.softmax(-1)


def root_of_zero(x):
    return x.sqrt()


def narrowed(x):
    return (x * 1e5).half().float()


@pytest.mark.parametrize(
    ("function", "subject", "code", "words"),
    [
        (overflow_after_a_mask, "exp", "return (y * 100).exp()", "forward"),
        (overflow_beside_a_mask, "exp", "return y.exp()", "forward"),
        (overflow_masked_too_late, "exp", "y = (x * 100).exp()", "It reaches the gradients."),
        (overflow_in_place, "exp_", "y.exp_()", "the loss"),
        (whole_row_masked, "_softmax", "return y.softmax(-1)", "into NaN"),
        (root_of_zero, "SqrtBackward0", "return x.sqrt()", "backward"),
        (narrowed, "_to_copy", "return (x * 1e5).half().float()", "float16"),
    ],
)
def test_the_origin_is_named(function, subject, code, words, device):
    finding = origin(function, device)
    assert (finding.kind, finding.path, finding.module_class) == ("non-finite", "1", "Applies")
    assert (finding.subject, finding.code, finding.file) == (subject, code, __file__)
    assert words in finding.cause


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_origin_is_found_inside_a_checkpoint(reentrant, device):
    for function, subject in ((root_of_zero, "SqrtBackward0"), (overflow_masked_too_late, "exp")):
        finding = origin(function, device, run=lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
        assert (finding.path, finding.subject) == ("1", subject)
        assert subject[:3].lower() in finding.code


class BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


def test_a_written_backward_is_named_by_its_own_line(device):
    finding = origin(BadBackward.apply, device)
    assert (finding.path, finding.code) == ("1", "return gradient / 0")


def test_a_bad_input_and_a_bad_weight_are_told_apart(device):
    assert origin(torch.tanh, device, value=math.nan).subject == "input"
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    model[1].weight.data[0, 0] = math.nan
    finding = first_non_finite(model, lambda: model(torch.ones(1, 2, device=device)).sum().backward())
    assert (finding.path, finding.subject) == ("1", "weight")
    assert not any(parameter._backward_hooks for parameter in model.parameters())
