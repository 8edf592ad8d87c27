"""A patched model is an ordinary Python object: what is done to it afterwards acts as on stock."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
import transformers
from transformers.loss import loss_utils

from optimum import attune
from optimum.attune.patches.padding import reasons
from tests.patches.padding.cases import PACKED, PADDED, assert_same_step, labelled, pair
from tests.patches.rwkv4.tiny import stock_model
from tests.patches.spies import attention_calls
from tests.patches.tiny import assert_matches, batch_for, gradients, relative_error, stock_and_patched, tiny_model


@pytest.mark.parametrize("padding", [None, "ones", "right"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "olmo2"])
def test_attention_that_is_told_to_look_both_ways(family, padding, device):
    stock, patched = stock_and_patched(family, device)
    for module in (*stock.modules(), *patched.modules()):
        if hasattr(module, "is_causal"):
            module.is_causal = False
    assert_matches(patched, stock, batch_for(stock, padding))


@pytest.mark.parametrize("path", ["", "model", "model.layers.0", "model.layers.1.mlp", "model.norm"])
def test_a_new_class_has_its_forward_run(path, device):
    stock, patched = pair("llama", device)
    attune.patch(patched, "reference", fuse_loss=True)
    patched(**labelled(stock, "right"))

    class Doubling(type(stock.get_submodule(path))):
        def forward(self, *args, extra=None, **kwargs):
            out = super().forward(*args, **kwargs)
            return 2 * out if torch.is_tensor(out) else type(out)(**{**out, next(iter(out)): 2 * out[0]})

    for model in (stock, patched):
        model.get_submodule(path).__class__ = Doubling
    assert "extra" in inspect.signature(patched.get_submodule(path).forward).parameters
    batch = labelled(stock, "right")
    ours, theirs = (model(**batch).loss for model in (patched, stock))
    assert relative_error(ours, theirs) < 1e-5
    assert relative_error(gradients(patched, ours), gradients(stock, theirs)) < 1e-4


def test_a_new_class_of_a_recurrent_model_has_its_forward_run():
    class Constant(transformers.RwkvForCausalLM):
        def forward(self, input_ids):
            return "its own"

    attune.patch(model := stock_model())
    model.__class__ = Constant
    assert model(torch.ones(1, 2).long()) == "its own"


@pytest.mark.parametrize("part", ["whole", "base"])
@pytest.mark.parametrize("family", ["llama", "bert", "gpt_oss"])
def test_eager_attention_can_be_asked_for_its_weights_in_the_config(family, part, device, tmp_path):
    stock, patched = (tiny_model(family, "eager").to(device) for _ in range(2))
    attune.patch(patched if part == "whole" else patched.base_model)
    for model in (stock, patched):
        model.config.output_attentions = True
    batch = batch_for(stock, "right")
    assert relative_error(*(torch.stack(model(**batch).attentions) for model in (patched, stock))) < 1e-4
    patched.save_pretrained(tmp_path)
    patched.config.output_attentions = False
    with attention_calls() as calls:
        assert patched(**batch).attentions is None
    assert calls


@pytest.mark.parametrize("part", ["whole", "base"])
@pytest.mark.parametrize("through", ["head", "base", "earlier reference"])
@pytest.mark.parametrize(("field", "value"), [("sliding_window", 2), ("num_hidden_layers", 1), ("is_causal", False)])
def test_an_edit_of_the_config_reaches_every_part(field, value, through, part, device):
    stock, patched = (tiny_model("mistral").to(device) for _ in range(2))
    earlier = patched.config
    attune.patch(patched if part == "whole" else patched.model)
    batch = {**batch_for(stock, None), "use_cache": False}
    before = patched(**batch).logits
    for config in (stock.config, {"head": patched.config, "base": patched.model.config}.get(through, earlier)):
        setattr(config, field, value)
    assert relative_error(stock(**batch).logits, before) > 1e-2
    assert_matches(patched, stock, batch)
    attune.unpatch(patched)
    assert patched.config is patched.model.config is earlier
    assert getattr(earlier, field) == value


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "bert", "olmo2", "rwkv4"])
def test_a_mask_may_be_filled_again_before_the_backward_pass(family, reentrant, device):
    model = (stock_model() if family == "rwkv4" else tiny_model(family)).to(device).train()
    attune.patch(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = []
    for refills in (False, True):
        batch = batch_for(model, "left")
        mask = batch["attention_mask"].bool()
        loss = model(batch["input_ids"] % model.config.vocab_size, attention_mask=mask).logits[:, -2:].sin().mean()
        if refills:
            mask.fill_(True)
        found.append(gradients(model, loss))
    assert relative_error(*found) < 1e-6


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "gpt2", "t5", "rwkv4"])
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_del_frees_every_weight_at_once(family):
    model = (stock_model() if family == "rwkv4" else tiny_model(family)).train()
    attune.patch(model, skip_padding=True, fuse_loss=True)
    batch = batch_for(model, "right")
    weights = [weakref.ref(it) for it in model.parameters()]
    gc.disable()  # A cycle that a call leaves would also keep its activations.
    try:
        model(**{**batch, "input_ids": batch["input_ids"] % model.config.vocab_size})[0].sum().backward()
        del model
        assert [it() for it in weights] == [None] * len(weights)
    finally:
        gc.enable()


def test_a_method_that_is_kept_outlives_its_model():
    stock, patched = stock_and_patched("llama", "cpu")
    forward, batch = patched.forward, batch_for(stock, None)
    del patched
    with attention_calls() as calls:
        assert relative_error(forward(**batch).logits, stock(**batch).logits) < 1e-5
    assert len(calls) == 2


def test_a_shallow_copy_runs_on_its_own_children(device):
    twins = []
    for model in pair("llama", device):
        twin = copy.copy(model)
        twin._modules = {**model._modules, "lm_head": copy.deepcopy(model.lm_head)}
        twin.lm_head.weight.data.neg_()
        twins.append(twin)
    assert_same_step(twins[1], twins[0], labelled(twins[0], "right"), PACKED)


@pytest.mark.parametrize("place", ["mapping", "helper", "torch", "instance"])
def test_a_replaced_loss_function_runs_and_sees_stocks_logits(place, device, monkeypatch):
    stock, patched = pair("llama", device, skip_padding=None)
    monkeypatch.setattr(reasons, "_pays", lambda *_: True)
    attune.patch(patched, fuse_loss=True)
    batch = labelled(stock, "right")
    assert_same_step(patched, stock, batch, PACKED)

    def of_all_logits(logits, *args, **kwargs):
        return logits.square().mean()

    if place == "mapping":
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", of_all_logits)
    elif place == "instance":
        stock.loss_function = patched.loss_function = lambda logits, labels, vocab_size: of_all_logits(logits)
    else:
        owner, name = (
            (loss_utils, "fixed_cross_entropy") if place == "helper" else (torch.nn.functional, "cross_entropy")
        )
        monkeypatch.setattr(owner, name, of_all_logits)
    assert_same_step(patched, stock, batch, PADDED)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "olmo2"])
def test_eager_attention_keeps_its_values_where_a_query_sees_no_key(family, device):
    stock, patched = (tiny_model(family, "eager").to(device).train() for _ in range(2))
    attune.patch(patched, skip_padding=False)
    batch = batch_for(stock, "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(patched, stock, batch, PADDED)
    assert relative_error(patched(**batch).logits, stock(**batch).logits) < 1e-5
