"""Training layers that are one autograd node each, with their attention inside, against stock."""

import contextlib
import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.flop_counter import FlopCounterMode

from optimum import attune
from optimum.attune.patches.layers import attention
from tests.patches.layers.test_nodes import FAMILIES, compared, pair, short_batch
from tests.patches.tiny import gradients, loss_of, real_outputs, relative_error, tiny_model


@pytest.fixture
def had_passes(monkeypatch):
    """For each attention inside a node, whether it did without autograd."""
    found, passes_for = [], attention.passes_for

    def spy(*arguments):
        found.append((passes := passes_for(*arguments)) is not None)
        return passes

    monkeypatch.setattr(attention, "passes_for", spy)
    return found


def uncached(model, padding=None):
    return short_batch(model, padding) | {"use_cache": False}


def logits(model, batch):
    return model(**batch).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_stock_in_every_gradient(family, device, had_passes):
    stock, patched = pair(family, device, skip_padding=True)
    assert compared(stock, patched, uncached(stock, "right")) == 2
    assert had_passes == [family != "gemma2"] * 2  # Its scores are capped.
    assert attune.stats(patched).paths["attention"].taken == 2


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("call", ["no mask", "key mask", "shared prefix", "documents", "window"])
def test_each_kind_of_batch(call, is_checkpointed, device, had_passes):
    fields = {"sliding_window": 2} if call == "window" else {}
    stock, patched = pair("mistral", device, call != "key mask", "sdpa", **fields)
    for model in (stock, patched) if is_checkpointed else ():
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = uncached(stock, "right") if call == "key mask" else uncached(stock) | {"attention_mask": None}
    ids = batch["input_ids"]
    if call == "shared prefix":
        ids[1, :-1] = ids[0, :-1]
    if call == "documents":
        batch |= {"input_ids": ids[:1], "position_ids": torch.arange(ids.shape[1], device=device)[None] % 2}
    assert compared(stock, patched, batch, logits) == (0 if is_checkpointed else 2)
    assert had_passes == [True] * (4 if is_checkpointed else 2)
    assert attune.stats(patched).paths["prefixes"].taken == (call == "shared prefix")


def test_after_an_attention_without_passes_the_layers_are_two_nodes(device, had_passes):
    """Under eager attention, a query that sees no key sees them all."""
    stock, patched = pair("llama", device, skip_padding=False, num_hidden_layers=3)
    assert compared(stock, patched, uncached(stock, "left"), logits) == 1 + 2 + 2
    assert had_passes == [False]


@pytest.mark.parametrize("change", [{"scaling": 2.0}, {"is_causal": False}])
def test_a_later_layer_may_attend_in_another_way(change, device, had_passes):
    stock, patched = pair("llama", device, attention="sdpa")
    for model in (stock, patched):
        vars(model.model.layers[1].self_attn).update(change)
    compared(stock, patched, uncached(stock), logits)
    assert had_passes == [True, "scaling" in change]


@pytest.mark.parametrize("padding", ["left", None], ids=["with autograd", "with passes"])
@pytest.mark.parametrize("trained", ["self_attn.v_proj", "self_attn.o_proj", "input_layernorm"])
def test_one_trained_weight(trained, padding, device):
    stock, patched = pair("llama", device, skip_padding=False, num_hidden_layers=1)
    for model in (stock, patched):
        model.requires_grad_(False).model.layers[0].get_submodule(trained).requires_grad_(True)
    assert compared(stock, patched, uncached(stock, padding), logits) == 1


def test_torchs_checkpoint_around_a_layer_saves_the_same_twice(device, had_passes):
    stock, patched = pair("llama", device, skip_padding=False)
    patched.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, patched.model.layers))
    assert compared(stock, patched, uncached(stock, "left"), logits) == 4
    assert not had_passes


def test_a_layers_output_may_be_edited(device):
    stock, patched = pair("llama", device)
    for model in (stock, patched):
        model.model.layers[0].register_forward_hook(lambda module, args, out: out.mul_(1.5))
    assert compared(stock, patched, uncached(stock), logits) == 2


def test_a_recomputation_takes_the_backend_of_a_block_that_has_closed(device, had_passes):
    stock = tiny_model("llama", "eager").to(device).train()
    stock.model.layers[1].self_attn.scaling = 2.0  # So that the mask cannot remember the first layer's passes.
    stock.gradient_checkpointing_enable({"use_reentrant": False})
    attune.patch(patched := copy.deepcopy(stock))
    with attune.use_backend("triton"):
        loss = loss_of(logits(patched, batch := uncached(stock)))
    assert relative_error(gradients(patched, loss), gradients(stock, loss_of(logits(stock, batch)))) < 1e-4
    assert had_passes == [True] * 4


@pytest.mark.parametrize("padding", ["left", None], ids=["with autograd", "with passes"])
def test_backward_may_be_repeated_watched_or_autocast_but_not_differentiated(padding, device, had_passes):
    stock, patched = pair("llama", device, skip_padding=False, num_hidden_layers=1)
    batch = uncached(stock, padding)
    weight, stock_weight = (model.model.layers[0].self_attn.k_proj.weight for model in (patched, stock))
    (expected,) = torch.autograd.grad(stock.model(**batch)[0].exp().sum(), stock_weight)
    loss = patched.model(**batch)[0].exp().sum()
    assert had_passes == [padding is None]
    for context in (FlopCounterMode(display=False), torch.autocast(device.type, torch.bfloat16), None):
        with context or contextlib.nullcontext():
            (found,) = torch.autograd.grad(loss, weight, retain_graph=True, create_graph=context is None)
        assert relative_error(found, expected) < 1e-4
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(found.square().sum() + weight.sum(), weight)


@pytest.mark.parametrize("by", ["input", "weight under autocast"])
def test_a_second_derivative_is_refused_by_what_the_node_saves_only_in_a_copy(by, device):
    patched, outs = pair("llama", device, num_hidden_layers=1)[1], []
    layer = patched.model.layers[0]
    layer.register_forward_hook(lambda module, args, out: outs.append(out))
    x = torch.randn(1, 3, patched.config.hidden_size, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.float16, enabled=by != "input"):
        patched.model(inputs_embeds=x, use_cache=False)
    (d_x,) = torch.autograd.grad(outs[0].sum(), x, create_graph=True)
    target = x if by == "input" else layer.mlp.up_proj.weight
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(d_x.square().sum() + target.sum(), target)


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("weights", ["float32", "half"])
def test_autocast_is_as_accurate_as_stock(weights, is_checkpointed, device, had_passes):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    models = [it.to(half) if weights == "half" else it for it in pair("qwen3", device, skip_padding=True)]
    exact = copy.deepcopy(models[0]).double()
    truth = gradients(exact, loss_of(real_outputs(exact, batch := uncached(exact, "right"))))
    errors = []
    for model in models:
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with torch.autocast(device.type, half):
            out = real_outputs(model, batch)
        errors.append(relative_error(gradients(model, loss_of(out)), truth))
    assert had_passes == [True] * (4 if is_checkpointed else 2)
    assert errors[1] <= 2 * errors[0]
