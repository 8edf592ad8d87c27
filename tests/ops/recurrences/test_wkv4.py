"""What only wkv4 has: keys in an exponent, and a key mask."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.ops.recurrences.cases import PADDINGS, Case, on_every_target, on_quick_targets
from tests.ops.recurrences.oracle import answer, assert_conforms, check, in_pieces, on_backend


@on_quick_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gates", ["usual", "weak", "any"])
def test_keys_of_100_and_minus_100(target, dtype, gates):
    check(target, Case("wkv4", length=150, large_keys=True, gates=gates), dtype)


@on_quick_targets
def test_large_keys_without_a_state_and_in_steps(target):
    check(target, Case("wkv4", large_keys=True, state=False, final=False))
    check(target, Case("wkv4", length=12, large_keys=True, loss=()), through=in_pieces(range(1, 12)))


@on_every_target
@pytest.mark.parametrize("length", [1, 70])
def test_a_state_of_zeros_is_an_empty_one_even_for_low_keys(target, length):
    call = Case("wkv4", batch=1, length=length, state=False, loss=("out",)).build(target.device, torch.float32)
    call.arguments["k"] -= 200
    zeros = torch.zeros_like(call.arguments["k"][:, 0])
    assert_conforms(functools.partial(target.wkv4, initial_state=(zeros,) * 3), call)


@on_quick_targets
@pytest.mark.parametrize("large_keys", [False, True], ids=["usual keys", "large keys"])
def test_100_000_tokens(target, large_keys):
    case = Case("wkv4", batch=1, length=100_000, channels=8 if target.device == "cpu" else 40, large_keys=large_keys)
    call = case.build(target.device, torch.float32)
    # From a memory of the whole sequence to one of a few tokens.
    call.arguments["w"] = -torch.logspace(-7, 0, case.channels, device=target.device).roll(case.channels // 2)
    assert_conforms(target.wkv4, call, answer(call, on_backend("wkv4", "portable")))


@on_every_target
def test_padding_is_stepped_over(target):
    kinds = ("holes",) if target.interpreted else tuple(PADDINGS)
    check(target, Case("wkv4", batch=len(kinds), length=18 if target.interpreted else 200, padding=kinds))


@on_quick_targets
@pytest.mark.parametrize("state", [True, False], ids=["state", "no state"])
@pytest.mark.parametrize("gates", ["weak", "any"])
def test_padding_with_hard_inputs(target, state, gates):
    case = Case("wkv4", batch=len(PADDINGS), padding=tuple(PADDINGS), state=state, gates=gates, large_keys=True)
    check(target, replace(case, length=150, layout="reversed axes"))
    check(target, replace(case, length=1, loss=()))


@on_quick_targets
def test_padding_in_packed_sequences_and_in_half_precision(target):
    check(target, Case("wkv4", packed=(5, 0, 80, 20), padding=("gap",)))
    check(target, Case("wkv4", padding=("holes", "left")), torch.bfloat16)


@on_quick_targets
@pytest.mark.parametrize("length", [1, 70])
def test_padding_leaves_the_bits_of_the_state(target, length):
    arguments = Case("wkv4", length=length, padding=("all", "all")).build(target.device, torch.float32).arguments
    torch.testing.assert_close(target.wkv4(**arguments)[1], arguments["initial_state"], rtol=0, atol=0)


@on_quick_targets
@pytest.mark.parametrize("channels", [1, 300])
def test_channels(target, channels):
    check(target, Case("wkv4", channels=channels))
    check(target, Case("wkv4", channels=channels, length=1, loss=()))


@on_quick_targets
def test_keys_that_tie_for_the_maximum_count_once(target):
    """With no decay, raising every key by 1 raises `max` by 1, however its gradient is shared."""
    arguments = Case("wkv4", length=150, gates="0", state=False).build(target.device, torch.float32).arguments
    k = arguments["k"].fill_(0.5).requires_grad_()
    (d_k,) = torch.autograd.grad(target.wkv4(**arguments)[1][2].sum(), k)
    torch.testing.assert_close(d_k.sum(1), torch.ones_like(d_k[:, 0]))
