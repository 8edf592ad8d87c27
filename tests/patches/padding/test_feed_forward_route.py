"""Hybrids and encoder-decoders, whose feed-forward blocks alone skip the padding."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel

from optimum import attune
from tests.patches.tiny import batch_for, relative_error, tiny_model
from tests.sweep.comparison import gradient_error, gradients_of
from tests.sweep.fast_paths import Rows, labelled
from tests.sweep.models import build


@pytest.fixture(autouse=True)
def _packing_always_pays(monkeypatch):
    monkeypatch.setattr("optimum.attune.backends.devices.packing_cost", lambda tokens: 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def pair(model_type, device):
    stock = build(model_type).to(device).train()
    attune.patch(patched := copy.deepcopy(stock))
    return stock, patched


def padding_stats(model):
    return attune.stats(model).paths["padding"]


def assert_same_gradients(patched, stock, *batches):
    ours, theirs = (sum(model(**batch).loss for batch in batches) for model in (patched, stock))
    assert relative_error(ours, theirs) < 1e-5
    assert gradient_error(gradients_of(patched, ours), gradients_of(stock, theirs)) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("model_type", "stacks"), [("lfm2", 1), ("t5", 2)])
def test_checkpointed_layers_recompute_on_their_own_calls_tokens(model_type, stacks, reentrant, device):
    stock, patched = pair(model_type, device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before = [vars(it).get("_gradient_checkpointing_func") for it in patched.modules()]
    assert_same_gradients(patched, stock, labelled(stock, "right"), labelled(stock, "left"))
    assert padding_stats(patched).taken >= stacks + (stacks == 2)
    assert all(
        vars(it).get("_gradient_checkpointing_func") is was for it, was in zip(patched.modules(), before, strict=True)
    )


def test_targets_without_a_mask_are_skipped_in_training_alone(device):
    stock, patched = pair("t5", device)
    batch = {name: it for name, it in labelled(stock, "right").items() if not name.startswith("decoder")}
    assert_same_gradients(patched, stock, batch)
    assert padding_stats(patched).taken == 2
    assert relative_error(patched.eval()(**batch).logits, stock.eval()(**batch).logits) < 1e-5
    assert padding_stats(patched).taken == 3


def test_skipped_positions_hold_zeros_and_are_watched(device):
    _, patched = pair("lfm2", device)
    attune.patch(patched, skip_padding=True)
    batch = labelled(patched, "right")
    hidden = patched.model(batch["input_ids"], batch["attention_mask"])[0]
    assert not hidden[batch["attention_mask"] == 0].any()
    hidden.sum().backward()
    with pytest.warns(UserWarning, match="a gradient reached a padded position"):
        patched(**batch)


def test_an_encoder_alone_gives_stocks_padding_without_evidence(device):
    stock, patched = pair("t5", device)
    batch = labelled(stock, "right")
    ours, theirs = (model.encoder(batch["input_ids"], batch["attention_mask"])[0] for model in (patched, stock))
    assert relative_error(ours, theirs) < 1e-5


def test_lora_on_a_bare_projection(device):
    models = []
    for model in pair("bart", device):
        torch.manual_seed(1)
        models.append(get_peft_model(model, LoraConfig(target_modules=["fc1", "fc2"], init_lora_weights=False)))
    batch = labelled(models[0].get_base_model(), "right")
    assert_same_gradients(models[1], models[0], batch)
    with Rows() as fewer:
        models[1](**batch)
    with Rows() as all_rows:
        models[0](**batch)
    assert fewer.count < all_rows.count


def test_another_checkpoint_wrapper_or_a_hook_keeps_the_padding(device):
    stock, patched = pair("lfm2", device)
    batch, layers = labelled(stock, "right"), patched.model.layers
    with layers[0].conv.register_forward_hook(lambda *arguments: None):
        assert_same_gradients(patched, stock, batch)
    layers[0] = checkpoint_wrapper(layers[0])
    patched(**batch, use_cache=False).loss.backward()
    assert (padding_stats(patched).taken, len(padding_stats(patched).not_taken)) == (0, 2)


def test_a_row_without_tokens_or_with_a_hole_keeps_the_padding(device):
    _, patched = pair("lfm2", device)
    for place in ((1, slice(None)), (0, 3)):
        batch = labelled(patched, "right")
        batch["attention_mask"][place] = 0
        batch["labels"][place[0]] = -100
        patched(**batch)
    assert padding_stats(patched).not_taken == {"a row has padding between its tokens, or nothing else": 2}


def test_a_block_that_mixes_its_tokens_is_left_alone():
    report = attune.patch(tiny_model("doge", is_moe=True, num_experts=16))
    assert "no feed-forward block" in next(it.detail for it in report.entries if it.patch == "padding")


def test_a_scored_padded_position_sees_the_others_under_alibi(device):
    stock = tiny_model("falcon", alibi=True).to(device).train()
    attune.patch(patched := copy.deepcopy(stock), skip_padding=True)
    batch = batch_for(stock, "left")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernels' gradient is wrong for a row that sees no key.
        assert_same_gradients(patched, stock, batch)
