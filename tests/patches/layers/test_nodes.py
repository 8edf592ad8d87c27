"""Training layers that run as chains, each one autograd node, against stock."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from optimum import attune
from tests.patches.intruders import SquashedLinears, wrap
from tests.patches.tiny import assert_matches, batch_for, gradients, loss_of, real_outputs, relative_error, tiny_model

pytest.importorskip("triton")
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")
FAMILIES += ("phi3", "olmo2", "granite", "cohere", "glm4", "phi", "arcee", "bert", "distilbert", "modernbert")


def pair(family, device, skip_padding=None, attention="eager", **fields):
    stock = tiny_model(family, attention, **fields).to(device).train()
    patched = copy.deepcopy(stock)
    attune.patch(patched, None if device.type == "cuda" else "triton", skip_padding=skip_padding)
    return stock, patched


def short_batch(model, padding=None):
    """The interpreter's time goes with the number of tokens."""
    ids = batch_for(model, None)["input_ids"][:2, : None if model.device.type == "cuda" else 3]
    mask = torch.ones_like(ids)
    if padding is not None:
        mask[0, 0 if padding == "left" else -1] = 0
    return {"input_ids": ids, "attention_mask": mask}


def chains_in(out, name="_ChainBackward"):
    """How many lie on the way to `out`. A plain layer is one, or with a cache one on each side of its attention."""
    nodes = [out.grad_fn]
    for node in nodes:
        nodes += {it for it, _ in node.next_functions if it is not None and it not in nodes}
    return sum(node.name() == name for node in nodes)


def compared(stock, patched, batch, outputs=real_outputs, name="_ChainBackward"):
    """Holds the outputs and every gradient to stock's, and returns the number of such nodes."""
    outs = [outputs(model, batch) for model in (patched, stock)]
    count = chains_in(outs[0], name)
    assert relative_error(*outs) < 1e-5
    sum(map(loss_of, outs)).backward()
    for (place, found), expected in zip(patched.named_parameters(), stock.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None), place
        # The floor is for a key's bias, whose gradient is zero but for rounding.
        assert found.grad is None or (found.grad - expected.grad).norm() <= 1e-4 * expected.grad.norm() + 1e-7, place
    return count


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "padding", ["left", pytest.param("right", marks=pytest.mark.gpu), pytest.param(None, marks=pytest.mark.gpu)]
)
def test_each_family_matches_stock_in_every_gradient(family, padding, device):
    stock, patched = pair(family, device, skip_padding=True)
    assert compared(stock, patched, short_batch(stock, padding)) == (
        2 if "bert" in family else 4
    )  # Encoders fill no cache.
    assert all(it.grad is not None for it in patched.parameters())


@pytest.mark.parametrize(("family", "autocast"), [("qwen3", True), ("gemma2", False)])
def test_half_precision_is_as_accurate_as_stock(family, autocast, device):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    models = [model.to(half) for model in pair(family, device)]
    exact = copy.deepcopy(models[0]).double()
    truth = real_outputs(exact, batch := short_batch(exact))
    true_gradients = gradients(exact, loss_of(truth))
    errors = []
    for model in models:
        with torch.autocast(device.type, half, enabled=autocast):
            out = real_outputs(model, batch)
        errors.append((relative_error(out, truth), relative_error(gradients(model, loss_of(out)), true_gradients)))
    assert chains_in(out) == 4
    assert all(ours <= 2 * theirs for theirs, ours in zip(*errors, strict=True))


def _double_input(module, args):
    return (2 * args[0],)


CHANGES = {
    "a hook on a projection": lambda layer: layer.self_attn.k_proj.register_forward_pre_hook(_double_input),
    "a hook on a norm": lambda layer: layer.input_layernorm.register_forward_hook(lambda module, args, out: -out),
    "a hook on the MLP": lambda layer: layer.mlp.register_forward_pre_hook(_double_input),
    "a frozen weight": lambda layer: layer.mlp.up_proj.requires_grad_(False),
    "a bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", nn.Parameter(layer.input_layernorm.weight.cos())),
    "another eps": lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.5),
    "a wrapped projection": lambda layer: setattr(layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_chains_go_around_a_part_that_is_not_plain(change, device):
    stock, patched = pair("llama", device, num_hidden_layers=1)
    for model in (stock, patched):
        CHANGES[change](model.model.layers[0])
    batch = {"input_ids": short_batch(stock)["input_ids"][:1, :2]}
    assert chains_in(patched(**batch).logits) >= 2
    assert_matches(patched, stock, batch)


@pytest.mark.parametrize("change", ["Linear", "linear", "activation", "mode", "default device"])
def test_code_that_changes_every_part_of_a_class_still_runs(change, device, monkeypatch):
    stock, patched = pair("llama", device, num_hidden_layers=1)
    places = {
        "Linear": (nn.Linear, "forward"),
        "linear": (nn.functional, "linear"),
        "activation": (type(stock.model.layers[0].mlp.act_fn), "forward"),
    }
    if change in places:
        wrap(monkeypatch, *places[change], torch.tanh)
    batch = {"input_ids": short_batch(stock)["input_ids"][:1, :2]}
    with {"mode": SquashedLinears(), "default device": device}.get(change, contextlib.nullcontext()):
        ours, theirs = (model(**batch).logits for model in (patched, stock))
    assert (chains_in(ours) == 0) == (change == "mode")
    assert relative_error(ours, theirs) < 1e-5
    assert relative_error(gradients(patched, loss_of(ours)), gradients(stock, loss_of(theirs))) < 1e-4


def test_gradients_cross_a_cache_and_a_layers_output_may_be_edited(device):
    def loss_through_cache(model):
        model.model.layers[0].register_forward_hook(lambda module, args, out: out.mul_(1.5))
        ids = short_batch(model)["input_ids"][:1]
        first = model(ids[:, :2], use_cache=True)
        return loss_of(model(ids[:, 2:], past_key_values=first.past_key_values).logits)

    stock, patched = pair("llama", device)
    loss = loss_through_cache(patched)
    assert chains_in(loss) == 7  # The first call's last one leads nowhere.
    assert relative_error(gradients(patched, loss), gradients(stock, loss_through_cache(stock))) < 1e-4


def test_backward_may_be_watched_autocast_or_recorded_but_not_differentiated(device):
    stock, patched = pair("llama", device, num_hidden_layers=1)
    batch = {"input_ids": short_batch(stock)["input_ids"][:1, :2]}
    weight, stock_weight = (model.model.layers[0].mlp.down_proj.weight for model in (patched, stock))
    (expected,) = torch.autograd.grad(stock.model(**batch)[0].exp().sum(), stock_weight)
    for context in (FlopCounterMode(display=False), torch.autocast(device.type, torch.bfloat16), torch.enable_grad()):
        loss = patched.model(**batch)[0].exp().sum()
        with context:
            (found,) = torch.autograd.grad(loss, weight, create_graph=isinstance(context, torch.enable_grad))
        assert relative_error(found, expected) < 1e-4
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(found.square().sum() + weight.sum(), weight)
