"""Code around a model that worked before it was patched, and could notice packing."""

import pytest
import torch
from torch import nn

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.patches.padding import reasons
from tests.patches.tiny import batch_for, relative_error

from .cases import PACKED, PADDED, assert_same_step, assert_same_tokens, labelled, pair, shapes_seen


@pytest.fixture
def _packing_pays(monkeypatch):
    monkeypatch.setattr(reasons, "_pays", lambda *_: True)


class Smoothing(nn.Module):
    """A head that is no transformers model, and mixes positions."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, **batch):
        hidden = self.base(**batch)[0]
        return (hidden + hidden.roll(-1, 1),)


@pytest.mark.usefixtures("_packing_pays")
def test_a_plain_module_around_the_base_model_is_an_unknown_head(device):
    stock, patched = map(Smoothing, pair("bert", device, "base"))
    attune.unpatch(patched)
    attune.patch(patched)
    assert_same_tokens(patched, stock, batch_for(stock.base, "right"), PADDED)


def test_skipped_positions_hold_zeros(device):
    stock, patched = pair("bert", device, "base")
    batch = batch_for(stock, "right")
    with shapes_seen() as seen:
        output = patched(**batch, output_hidden_states=True)
    assert seen == PACKED
    assert not torch.stack(output.hidden_states)[:, batch["attention_mask"] == 0].any()


@pytest.mark.usefixtures("_packing_pays")
def test_hidden_states_get_the_gradient_of_the_loss(device):
    def saliency(model):
        output = model(**labelled(model, "right"), output_hidden_states=True)
        return torch.autograd.grad(output.loss, output.hidden_states[1])[0]

    stock, patched = pair("llama", device, skip_padding=None)
    assert relative_error(saliency(patched), saliency(stock)) < 1e-4


def test_a_named_backend_that_takes_no_packed_rows(device, monkeypatch):
    class Unpacked(attune.Backend):
        name = "unpacked"
        attention = registry.REFERENCE.attention

        def reasons(self, call):
            return ["does not take cu_seqlens"] * ("cu_seqlens" in call.features)

    monkeypatch.setitem(registry.all_backends(), Unpacked.name, Unpacked())
    stock, patched = pair("llama", device)
    with attune.use_backend(Unpacked.name):
        assert_same_step(patched, stock, labelled(stock, "right"), PADDED)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_positions_that_are_all_zero_mark_no_documents(family, device):
    stock, patched = pair(family, device, "base")
    batch = batch_for(stock, "right")
    assert_same_tokens(patched, stock, {**batch, "position_ids": batch["input_ids"] * 0}, PACKED)


def test_forward_still_names_its_arguments(device):
    stock, patched = pair("llama", device)
    assert patched.forward.__name__ == stock.forward.__name__
    assert patched.forward.__code__ is stock.forward.__code__


def test_a_subclass_of_linear_may_need_the_batch(device):
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x[:, :1])

    stock, patched = pair("llama", device, "base")
    for model in (stock, patched):
        model.layers[0].mlp.up_proj.__class__ = Centred
    assert_same_tokens(patched, stock, batch_for(stock, "right"), PADDED)


def test_a_global_hook_sees_the_batch(device):
    stock, patched = pair("llama", device, "base")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same_tokens(patched, stock, batch_for(stock, "right"), PADDED)
