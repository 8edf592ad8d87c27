import itertools

import pytest
import torch

from optimum.attune.models.token_shift import token_shift


def by_loop(x, last, mask):
    previous = []
    for position in range(x.shape[1]):
        previous.append(last)
        last = torch.where(mask[:, position, None], x[:, position], last)
    return torch.stack(previous, dim=1), last


@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_values_and_gradients_equal_a_loop_for_every_mask(length, carried, masked, device):
    mask = torch.tensor(list(itertools.product([not masked, True], repeat=length)), device=device)
    x = torch.randn(len(mask), length, 3, device=device, requires_grad=True)
    last = (torch.randn if carried else torch.zeros)(len(mask), 3, device=device, requires_grad=True)
    actual = token_shift(x, last if carried else None, mask if masked else None)
    expected = by_loop(x, last, mask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    def gradients(results):
        loss = results[0].sin().sum() + results[1].cos().sum()
        return torch.autograd.grad(loss, [x, last] if carried else [x])

    torch.testing.assert_close(gradients(actual), gradients(expected))
