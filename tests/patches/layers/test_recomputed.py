"""Checkpointed layers that are one autograd node each, and those that must stay under torch's checkpoint."""

import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint, noop_context_fn

from optimum import attune
from optimum.attune import _compat
from optimum.attune.backends.triton.layers import operations
from tests.patches.layers import test_nodes
from tests.patches.layers.test_nodes import CHANGES, FAMILIES, chains_in, pair, short_batch
from tests.patches.tiny import gradients, loss_of, real_outputs, relative_error


def checkpointed(family, device, options=None, **fields):
    models = pair(family, device, skip_padding=True, **fields)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False} | (options or {}))
    return models


def recomputed_in(out):
    return chains_in(out, "_RecomputedChainBackward")


compared = functools.partial(test_nodes.compared, name="_RecomputedChainBackward")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_stock_in_every_gradient(family, device):
    stock, patched = checkpointed(family, device)
    assert compared(stock, patched, short_batch(stock, "left")) == 2


@pytest.mark.parametrize("call", ["no mask", "shared prefix", "documents"])
def test_each_kind_of_batch(call, device):
    stock, patched = checkpointed("llama", device)
    ids = short_batch(stock)["input_ids"]
    batch = {"input_ids": ids, "use_cache": False}
    if call == "shared prefix":
        ids[1, :-1] = ids[0, :-1]
    if call == "documents":
        batch["position_ids"] = torch.arange(ids.shape[1], device=device).remainder(2).expand_as(ids)
    outs = [model(**batch).logits for model in (patched, stock)]
    assert recomputed_in(outs[0]) == 2
    assert relative_error(gradients(patched, loss_of(outs[0])), gradients(stock, loss_of(outs[1]))) < 1e-4
    assert attune.stats(patched).paths["prefixes"].taken == (call == "shared prefix")


@pytest.mark.parametrize("change", CHANGES)
def test_only_a_layer_of_plain_parts_is_one_node(change, device):
    stock, patched = checkpointed("llama", device)
    for model in (stock, patched):
        CHANGES[change](model.model.layers[0])
    assert compared(stock, patched, short_batch(stock)) == (1 if "hook" in change or "wrapped" in change else 2)


def test_a_layer_that_falls_back_is_counted_once(device):
    patched = checkpointed("llama", device)[1]
    counts = []
    for options in ({}, {"debug": False}):
        patched.gradient_checkpointing_enable({"use_reentrant": False} | options)
        CHANGES["a hook on a projection"](patched.model.layers[0])
        patched(**short_batch(patched))
        counts.append(attune.stats(patched).paths["layers"].taken - sum(counts))
    assert counts[0] == counts[1] > 0


def test_a_hook_on_the_layer_still_runs(device):
    stock, patched = checkpointed("llama", device)
    for model in (stock, patched):
        model.model.layers[0].register_forward_hook(lambda module, args, out: out.tanh())
    assert compared(stock, patched, short_batch(stock)) >= 1


@pytest.mark.parametrize("trained", ["model.layers.1.self_attn.v_proj", "model.layers.0.mlp.down_proj"])
def test_one_trained_weight(trained, device):
    stock, patched = checkpointed("llama", device)
    for model in (stock, patched):
        model.disable_input_require_grads()
        model.requires_grad_(False).get_submodule(trained).requires_grad_(True)
    assert compared(stock, patched, short_batch(stock, "left")) == 2 - ("1" in trained)


@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"context_fn": noop_context_fn}, {"debug": False}])
def test_other_options_keep_torchs_checkpoint(options, device):
    stock, patched = checkpointed("llama", device, options)
    assert compared(stock, patched, short_batch(stock)) == 0


def test_a_checkpoint_function_of_ones_own_is_called(device):
    stock, patched = checkpointed("llama", device)
    calls = []

    def own(function, *args, **options):
        calls.append(function)
        return checkpoint(function, *args, **options)

    patched._set_gradient_checkpointing(True, functools.partial(own, use_reentrant=False))
    assert compared(stock, patched, short_batch(stock)) == 0
    assert len(calls) == 2


@pytest.mark.parametrize(("family", "field"), [("llama", "attention_dropout"), ("phi3", "resid_pdrop")])
def test_dropout_draws_the_same_masks_again(family, field, device):
    patched, found = pair(family, device, **{field: 0.5})[1], []
    attune.patch(patched, graph_layers=False)
    for is_checkpointed in (False, True):
        if is_checkpointed:
            patched.gradient_checkpointing_enable({"use_reentrant": False})
        batch = short_batch(patched)
        torch.manual_seed(0)
        out = real_outputs(patched, batch)
        assert recomputed_in(out) == 0
        found.append(gradients(patched, loss_of(out)))
    assert relative_error(*found) < 1e-5


def test_a_learned_mask_gets_its_gradient(device):
    found = []
    for model in checkpointed("llama", device):
        ids = short_batch(model)["input_ids"]
        mask = torch.zeros(len(ids), 1, ids.shape[1], ids.shape[1], device=device, requires_grad=True)
        found += torch.autograd.grad(loss_of(model(ids, attention_mask=mask, use_cache=False).logits), mask)
    assert relative_error(found[1], found[0]) < 1e-4


def test_a_layer_keeps_only_its_input_and_hands_that_to_offloading_hooks(device, monkeypatch):
    patched, made, saved = checkpointed("llama", device)[1], [], []
    kernels = operations.launchers()

    def glu(gate, *others):
        made.append(weakref.ref(gate))
        return kernels.glu(gate, *others)

    monkeypatch.setattr("optimum.attune.backends.triton.layers.steps.launchers", lambda: kernels._replace(glu=glu))
    inputs = []
    patched.model.norm.register_forward_pre_hook(lambda module, args: inputs.extend(saved))
    embedded = torch.randn(1, 3, patched.config.hidden_size, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.shape) or it.clone(), lambda it: it):
        out = patched.model(inputs_embeds=embedded, use_cache=False)[0]
    assert inputs == [embedded.shape] * 2
    assert [it() for it in made] == [None] * 2
    saved.clear()
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it.shape) or it, lambda it: it):
        out.sum().backward()
    assert [it() for it in made] == [None] * 4
    assert not saved


@pytest.mark.parametrize("is_one_node", [True, False])
def test_a_kept_loss_holds_neither_the_rotary_tables_nor_frozen_weights(is_one_node, device):
    patched = checkpointed("llama", device, None if is_one_node else {"debug": False})[1]
    held = [weakref.ref(patched.model.layers[0].mlp.up_proj.weight.requires_grad_(False))]
    patched.model.rotary_emb.register_forward_hook(lambda module, args, out: held.extend(map(weakref.ref, out)))
    loss = patched.model(**short_batch(patched))[0].sum()
    assert recomputed_in(loss) == 2 * is_one_node
    loss.backward()
    del patched
    gc.collect()
    assert [it() is None for it in held] == [True] * 3


def test_the_first_call_that_asks_for_hidden_states_gets_them_all(device):
    stock, patched = checkpointed("llama", device)
    found, expected = (it(**short_batch(it), output_hidden_states=True).hidden_states for it in (patched, stock))
    assert relative_error(torch.stack(found), torch.stack(expected)) < 1e-5


def test_backward_may_be_repeated_or_autocast_but_not_differentiated(device):
    stock, patched = checkpointed("llama", device, num_hidden_layers=1)
    batch = {"input_ids": short_batch(stock)["input_ids"][:1, :2], "use_cache": False}
    weight, stock_weight = (model.model.layers[0].self_attn.k_proj.weight for model in (patched, stock))
    (expected,) = torch.autograd.grad(stock.model(**batch)[0].exp().sum(), stock_weight)
    loss = patched.model(**batch)[0].exp().sum()
    assert recomputed_in(loss) == 1
    for is_last in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=not is_last):
            (found,) = torch.autograd.grad(loss, weight, retain_graph=True, create_graph=is_last)
        assert relative_error(found, expected) < 1e-4
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(found.square().sum() + weight.sum(), weight)


def test_a_call_leaves_the_layers_their_checkpoint_function_even_if_it_fails(device):
    patched = checkpointed("llama", device)[1]
    before = [vars(it)[_compat.CHECKPOINT] for it in patched.model.layers]
    patched(**short_batch(patched))
    with pytest.raises(RuntimeError):
        patched(inputs_embeds=torch.zeros(1, 2, patched.config.hidden_size + 1, device=device))
    assert [vars(it)[_compat.CHECKPOINT] for it in patched.model.layers] == before
