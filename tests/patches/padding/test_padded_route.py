"""Wherever the caller could tell, the layers see the padding."""

import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from tests.patches.intruders import wrap
from tests.patches.tiny import LENGTH, batch_for, relative_error, tiny_config, tiny_model

from .cases import PACKED, PADDED, WITH_TWO_READ, assert_same_step, assert_same_tokens, labelled, pair, shapes_seen


def padding_entry(model, **options):
    (entry,) = (entry for entry in attune.patch(model, **options).entries if entry.patch == "padding")
    return entry


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_label_scored_from_padding(family, padding, device):
    stock, patched = pair(family, device)
    batch = batch_for(stock, padding)
    assert_same_step(patched, stock, {**batch, "labels": batch["input_ids"]}, PADDED)


def test_the_first_token_after_left_padding_is_scored_from_padding(device):
    stock, patched = pair("llama", device)
    batch = batch_for(stock, "left")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(patched, stock, {**batch, "labels": labels}, WITH_TWO_READ)
    assert_same_step(patched, stock, {**batch, "labels": labels, "shift_labels": labels}, PACKED)
    assert_same_step(patched, stock, {**batch, "labels": labels, "shift_labels": batch["input_ids"]}, PADDED)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_classifier_that_pools_a_padded_position(family, device):
    stock, patched = pair(family, device, "ForSequenceClassification")
    batch = {**batch_for(stock, "right"), "labels": torch.tensor([0, 1, 1], device=device)}
    ids = batch.pop("input_ids")
    assert_same_step(patched, stock, {**batch, "input_ids": ids.masked_fill(ids == 0, 5)}, WITH_TWO_READ)
    assert_same_step(
        patched, stock, {**batch, "inputs_embeds": stock.get_input_embeddings()(ids).detach()}, WITH_TWO_READ
    )


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_question_answering(family, device):
    stock, patched = pair(family, device, "ForQuestionAnswering")
    span = torch.tensor([0, 1, 2], device=device)
    assert_same_step(
        patched, stock, {**batch_for(stock, "right"), "start_positions": span, "end_positions": span}, PADDED
    )
    assert not padding_entry(patched).applied


def test_generation_from_right_padding_without_a_cache(device):
    stock, patched = (model.eval() for model in pair("llama", device))
    options = {**batch_for(stock, "right"), "use_cache": False, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(patched.generate(**options), stock.generate(**options))


def test_a_passed_cache_a_square_mask_and_attention_weights(device):
    stock, patched = pair("llama", device)
    batch = batch_for(stock, "right")
    square = batch["attention_mask"].bool()[:, None, None] & torch.ones(LENGTH, LENGTH, device=device).tril().bool()
    assert_same_step(patched, stock, {**labelled(stock, "right"), "attention_mask": square}, PADDED)
    cache = transformers.DynamicCache()
    patched(**batch, past_key_values=cache)
    assert cache.layers[0].keys.shape[::2] == (3, LENGTH)
    assert patched(**batch, output_attentions=True).attentions[0].shape == (3, 4, LENGTH, LENGTH)


class Mixer(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


def test_hooks_and_unknown_layers_see_the_batch(device):
    stock, patched = pair("llama", device)
    batch = batch_for(stock, "right")
    patched(**batch, output_hidden_states=True)  # transformers' own hooks stay on from here
    shapes = []
    patched.model.embed_tokens.register_forward_hook(lambda module, args, out: shapes.append(out.shape[:2]))
    assert_same_tokens(patched, stock, batch, PACKED)
    with patched.model.layers[1].mlp.up_proj.register_forward_hook(lambda m, args, out: shapes.append(out.shape[:2])):
        assert_same_tokens(patched, stock, batch, PADDED)
    assert shapes == [(3, LENGTH)] * 3
    assert_same_tokens(patched, stock, batch, PACKED)
    for model in (stock, patched):
        model.model.layers[0].mlp.forward = Mixer().forward
    assert_same_tokens(patched, stock, batch, PADDED)
    for model in (stock, patched):
        model.model.layers[0].mlp = Mixer()
    assert_same_tokens(patched, stock, batch, PADDED)


def test_a_forward_that_is_replaced_on_its_class_sees_the_batch(device, monkeypatch):
    stock, patched = pair("llama", device)
    batch = batch_for(stock, "right")
    assert_same_tokens(patched, stock, batch, PACKED)
    with monkeypatch.context() as scope:
        wrap(scope, type(stock.model.layers[0].mlp), "forward", Mixer())
        assert_same_tokens(patched, stock, batch, PADDED)
    with monkeypatch.context() as scope:
        wrap(scope, type(stock.model), "forward", lambda output: output)
        assert not padding_entry(tiny_model("llama")).applied
        assert_same_tokens(patched, stock, batch, PADDED)


def test_a_compiled_model_keeps_its_shapes(device):
    stock, patched = pair("llama", device, num_hidden_layers=1)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    batch = batch_for(stock, "right")
    assert relative_error(compiled(**batch).logits, stock(**batch).logits) < 1e-4  # at the padding too


def test_an_exported_model_follows_a_new_mask():
    stock, patched = (model.eval() for model in pair("llama", "cpu", num_hidden_layers=1))
    first, second = ({**batch_for(stock, side), "use_cache": False} for side in ("left", "right"))
    exported = torch.export.export(patched, (), first).module()
    assert relative_error(exported(**second).logits, stock(**second).logits) < 1e-4


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_follows_a_new_mask():
    stock, patched = pair("llama", "cuda")
    batch = batch_for(stock, "right")
    attune.patch(patched, skip_padding=False)
    patched(**batch, use_cache=False)  # loads the kernels
    attune.patch(patched, skip_padding=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = patched(**batch, use_cache=False).logits
    for name, tensor in batch_for(stock, "left").items():
        batch[name].copy_(tensor)
    graph.replay()
    real = batch["attention_mask"].bool()
    assert relative_error(logits[real], stock(**batch).logits[real]) < 1e-4


class OwnHead(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        return self.model(**inputs)


def test_an_unknown_head_skips_padding_only_when_asked(device):
    model = OwnHead(tiny_config("llama", hidden_size=1024, num_hidden_layers=1)).to(device)
    for wanted, shapes in ((None, PADDED), (True, PACKED), (None, PACKED), (False, PADDED), (None, PADDED)):
        attune.patch(model, skip_padding=wanted)
        with shapes_seen() as seen:
            model(**batch_for(model))
        assert seen == shapes


def test_a_head_whose_forward_is_replaced_later(device):
    stock, patched = pair("llama", device, skip_padding=None, hidden_size=1024, num_hidden_layers=1)
    patched.forward = type(patched).forward.__get__(patched)
    batch = batch_for(stock, "right")
    assert_same_step(patched, stock, {**batch, "labels": batch["input_ids"]}, PADDED)


@pytest.mark.parametrize(("hidden_size", "shapes"), [(32, PADDED), (1024, PACKED)])
def test_by_default_padding_is_skipped_where_that_pays(hidden_size, shapes):
    stock, patched = pair("llama", "cpu", skip_padding=None, hidden_size=hidden_size, num_hidden_layers=1)
    assert_same_step(patched, stock, labelled(stock, "right"), shapes)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("mamba", {}), ("bert", {"is_decoder": True}), ("gemma3_text", {"use_bidirectional_attention": True})],
)
def test_what_is_not_verified_is_reported(family, fields):
    entry = padding_entry(tiny_model(family, **fields), skip_padding=True)
    assert not entry.applied
    assert "verified" in entry.detail
