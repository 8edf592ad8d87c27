import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimum import attune
from optimum.attune.benchmarking import count_budget
from optimum.attune.benchmarking.budget import Cost

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


def total(function, *args):
    with count_budget() as budget:
        function(*args)
    return budget.total


@modes
@pytest.mark.parametrize(
    ("function", "copied_bytes"),
    [
        (lambda x: x.clone(), 48),
        (lambda x: x.T.contiguous(), 48),
        (lambda x: x.T.reshape(-1), 48),
        (lambda x: x.double(), 96),
        (lambda x: torch.cat([x, x]), 96),
        (lambda x: x.repeat(2, 1), 96),
        (lambda x: x[0].copy_(x[1]), 16),
        (lambda x: x.contiguous().float().reshape(-1), 0),
        (lambda x: x + 1, 0),
    ],
)
def test_copies_and_their_bytes(function, copied_bytes, mode, device):
    with mode():
        cost = total(function, torch.ones(3, 4, device=device))
    assert (cost.copies, cost.copied_bytes, cost.host_reads) == (int(copied_bytes > 0), copied_bytes, 0)


@modes
@pytest.mark.parametrize(
    ("function", "reads"),
    [
        (lambda x: x[0].item(), 1),
        (lambda x: float(x[0]), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: torch.equal(x, x), 1),
        (lambda x: x[x.long()], 0),
        (lambda x: x.sum() * x.shape[0], 0),
    ],
)
def test_host_reads_count_the_same_on_every_device(function, reads, mode, device):
    with mode():
        assert total(function, torch.ones(3, device=device)).host_reads == reads


def test_views_are_counted_apart_from_operations():
    assert total(lambda x: (x.transpose(0, 1) + 1).exp(), torch.ones(3, 4)) == Cost(operations=2, views=1)


def test_saved_bytes_count_each_storage_once_and_no_parameter():
    weight, x = nn.Parameter(torch.ones(4, 4)), torch.ones(3, 4, requires_grad=True)
    assert total(lambda: x @ weight.T + x * x + x[:1].sin()).saved_bytes == 48
    assert total(lambda: x.exp().exp().exp()).saved_bytes == 3 * 48
    assert total(lambda: checkpoint(lambda y: y.exp().exp().exp(), x, use_reentrant=False)).saved_bytes <= 48


def test_backward_is_charged_to_the_forward_line(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with count_budget() as budget:
        y = x.double()
        y.sum().backward()
    assert {line.text: cost.copied_bytes for line, cost in budget.lines.items() if cost.copies} == {
        "y = x.double()": 24 + 12
    }


def test_a_kernel_is_one_operation():
    q = torch.randn(1, 8, 2, 16)
    assert total(lambda: attune.ops.attention(q, q, q, causal=True, backend="portable")) == Cost(operations=1)


def test_counting_changes_no_result_and_hides_no_error():
    layer, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    expected = torch.autograd.grad(layer(x).sum(), layer.parameters())
    with count_budget():
        actual = torch.autograd.grad(layer(x).sum(), layer.parameters())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), count_budget() as budget:
        layer(x).add_(1).sum().backward()
    spent = budget.total
    layer(x)
    assert budget.total == spent


def test_excess_names_the_line_and_a_saving_elsewhere_does_not_hide_it():
    def step(x, is_new):
        if is_new:
            x.clone()
        else:
            x.double()
        return x + 1

    with count_budget() as before:
        step(torch.ones(3), False)
    with count_budget() as after:
        step(torch.ones(3), True)
    assert not after.excess_over(after)
    clone_line = step.__code__.co_firstlineno + 2
    assert f"test_budget_counter.py:{clone_line} in step: x.clone()\n      operations=1, copies=1, copied_bytes=12" in (
        str(after.excess_over(before))
    )
    with pytest.raises(TypeError, match="baseline must be a Budget"):
        after.excess_over(before.total)
