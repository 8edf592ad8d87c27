"""Dropout, on every backend. Identity values make the output the attention weights, which reveals the mask."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.attention_cases import EVERYTHING, GROUPED, Case
from tests.ops.attention_oracle import assert_conforms, evaluate
from tests.ops.targets import on_targets, usual_dtype

SQUARE = Case(batch=2, q_len=64, head_dim=64)


def seeded(attention, seed):
    def run(**arguments):
        torch.manual_seed(seed)
        return attention(**arguments)

    return run


def kept_weights(attention, arguments):
    """Bool [B, H, Tq, Tk]. A call reveals Dv keys, so with more keys `attention` must repeat its mask."""
    v = arguments["v"]
    k_len, value_dim = v.shape[1], v.shape[3]
    identity = torch.eye(k_len, k_len + -k_len % value_dim, device=v.device, dtype=v.dtype)
    even = arguments | {"q": torch.zeros_like(arguments["q"]).requires_grad_()}
    parts = [attention(**even | {"v": x[:, None].expand_as(v).contiguous()}) for x in identity.split(value_dim, dim=1)]
    return torch.cat(parts, dim=-1)[..., :k_len].transpose(1, 2) != 0


def square_call(target, dropout):
    arguments, d_out = SQUARE.build(target.device, usual_dtype(target))
    return arguments | {"dropout": dropout}, d_out


def assert_rate(events, probability, what):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean().item() - probability) < 5 * deviation, what


@on_targets()
@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.9])
def test_the_rate_is_as_asked(target, dropout):
    assert_rate(~kept_weights(target.attention, square_call(target, dropout)[0]), dropout, "dropped")


@on_targets()
def test_draws_are_independent(target):
    arguments, _ = square_call(target, 0.5)
    kept, kept_next = (kept_weights(target.attention, arguments) for _ in range(2))
    assert_rate(kept == kept_next, 0.5, "calls")
    assert_rate(kept == kept.mT.roll(1, dims=0), 0.5, "transposed")
    assert_rate(kept[0, 1] == kept[1, 0], 0.5, "batch against heads")
    assert_rate(kept[..., 1:, :-1] == kept[..., :-1, 1:], 0.5, "diagonal")
    for axis, size in enumerate(kept.shape):
        for shift in (shift for shift in (1, 2, 4, 16, 32) if shift < size):
            early, late = kept.narrow(axis, 0, size - shift), kept.narrow(axis, shift, size - shift)
            assert_rate(early == late, 0.5, f"axis {axis}, {shift} apart")
    corners = kept[..., ::2, ::2] ^ kept[..., 1::2, ::2] ^ kept[..., ::2, 1::2] ^ kept[..., 1::2, 1::2]
    assert_rate(corners, 0.5, "a row's draw combined with a column's")


@on_targets()
def test_heads_that_share_keys_draw_apart(target):
    arguments, _ = Case(q_len=64, head_dim=64, kv_heads=1).build(target.device, usual_dtype(target))
    kept = kept_weights(target.attention, arguments | {"dropout": 0.5})
    assert_rate(kept[:, 0] == kept[:, 1], 0.5, "heads")


def assert_backward_uses_the_mask(target, case, dtype):
    arguments, d_out = case.build(target.device, dtype)
    arguments["dropout"] = 0.3
    attention = seeded(target.attention, 1)
    assert_conforms(attention, arguments, d_out, kept=kept_weights(attention, arguments))


@on_targets()
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(q_len=64, head_dim=64), id="dense"),
        pytest.param(Case(q_len=60, head_dim=64, causal=True, padding=("left", "right"), **GROUPED), id="padded"),
        pytest.param(Case(packed=(20, 0, 41), head_dim=64, causal=True), id="packed"),
        pytest.param(Case(q_len=3, k_len=64, head_dim=64, **GROUPED), id="short_query"),
        pytest.param(Case(**EVERYTHING, q_len=40, k_len=60, head_dim=64, padding=("holes",)), id="everything"),
    ],
)
def test_backward_uses_the_forward_mask(target, case):
    assert_backward_uses_the_mask(target, case, usual_dtype(target))


@on_targets(lambda target: not target.interpreted)
def test_backward_uses_the_forward_mask_across_tiles(target):
    case = Case(q_len=600, head_dim=128, causal=True, batch=2, **GROUPED)
    assert_backward_uses_the_mask(target, case, torch.bfloat16)


@on_targets()
def test_manual_seed_decides_the_mask(target):
    arguments, _ = square_call(target, 0.5)
    first, again, other = (seeded(target.attention, seed)(**arguments) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@on_targets()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(target, reentrant):
    arguments, d_out = Case(q_len=30, head_dim=64).build(target.device, usual_dtype(target))

    def layer(v):
        return target.attention(**arguments | {"v": v}, dropout=0.5)

    gradients = []
    for run in (layer, lambda v: checkpoint(layer, v, use_reentrant=reentrant)):
        torch.manual_seed(1)
        v = arguments["v"].clone().requires_grad_()
        out = run(v)
        torch.rand(5, device=target.device)
        out.backward(d_out)
        gradients.append(v.grad)
    torch.testing.assert_close(*gradients)


@on_targets()
def test_dropping_everything_gives_zeros(target):
    results = evaluate(target.attention, *square_call(target, 1.0))
    assert not any(x.any() for x in results.values())


@on_targets()
def test_no_dropout_draws_nothing(target):
    arguments, _ = Case(q_len=20).build(target.device, usual_dtype(target))
    state = torch.cuda.get_rng_state if target.device == "cuda" else torch.get_rng_state
    before = state()
    target.attention(**arguments, dropout=0.0)
    assert torch.equal(state(), before)
