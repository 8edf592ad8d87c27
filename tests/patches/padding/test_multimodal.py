"""Batches with images: the text model skips its padding, and the loss and every gradient are stock's."""

import copy

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.patches.calls import parameters_of
from tests.patches.tiny import batch_for, relative_error
from tests.sweep import models
from tests.sweep.comparison import gradient_error, gradients_of
from tests.sweep.fast_paths import Rows
from tests.sweep.sizes import tiny_config

IMAGE, START, END, LENGTH = 90, 91, 92, 12
_PIXELS = {"image_size": 8, "patch_size": 4}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN_VISION = {"patch_size": 2, "out_hidden_size": 32}
_QWEN3_VISION = _QWEN_VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}


def _plain_images(config):
    return {"pixel_values": torch.randn(2, 3, 8, 8)}


def _qwen_images(config):
    return {"pixel_values": torch.randn(32, 3 * 2 * 2 * 2), "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}


def _gemma4_images(config):
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, 16, 2)
    return {"pixel_values": torch.rand(2, 16, 3 * 4 * 4), "image_position_ids": places}


# The config's fields, its image model's, and two images of four tokens each.
MODELS = {
    "llava": ({"image_token_index": IMAGE}, _PIXELS, _plain_images),
    "gemma3": ({"image_token_index": IMAGE, "mm_tokens_per_image": 4}, _PIXELS, _plain_images),
    "gemma4": (
        {"image_token_id": IMAGE},
        {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 4},
        _gemma4_images,
    ),
    "mistral3": (
        {"image_token_index": IMAGE, "spatial_merge_size": 1},
        _PIXELS,
        lambda config: {**_plain_images(config), "image_sizes": torch.tensor([[8, 8]] * 2)},
    ),
    "qwen2_vl": (_QWEN, {"patch_size": 2}, _qwen_images),
    "qwen2_5_vl": (_QWEN, _QWEN_VISION | {"window_size": 8, "fullatt_block_indexes": [1]}, _qwen_images),
    "qwen3_vl": (_QWEN, _QWEN3_VISION, _qwen_images),
    "qwen3_vl_moe": (_QWEN, _QWEN3_VISION, _qwen_images),
    "qwen3_5": (_QWEN, _QWEN_VISION | {"num_position_embeddings": 16}, _qwen_images),
    "qwen3_5_moe": (_QWEN, _QWEN_VISION | {"num_position_embeddings": 16}, _qwen_images),
}


def build(model_type, device):
    fields, vision, _ = MODELS[model_type]
    config = tiny_config(model_type)
    config.update(fields)
    config.vision_config = config.vision_config or tiny_config(f"{model_type}_vision")
    config.vision_config.update(vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device).train()


def batch_with_images(model, side):
    """The second row has no image."""
    ids, real = torch.randint(3, IMAGE, (3, LENGTH)), torch.arange(LENGTH) < torch.tensor([[LENGTH], [4], [8]])
    ids[::2, 1:7] = torch.tensor([START, *[IMAGE] * 4, END])
    if side == "left":
        ids, real = (
            torch.stack([it.roll(int((~row).sum())) for it, row in zip(x, real, strict=True)]) for x in (ids, real)
        )
    ids[~real] = 0
    labels = ids.masked_fill(~(real & real.roll(1, 1)) | (ids >= IMAGE), -100)
    types = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    batch = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": labels,
        **MODELS[model.config.model_type][2](model.config),
    }
    batch |= {types: (ids == IMAGE).long()} if types in parameters_of(model) else {}
    return {name: it.to(model.device) for name, it in batch.items()}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_step_with_images_is_stock_on_fewer_rows(model_type, side, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock = build(model_type, device)
    patched, batch = copy.deepcopy(stock), batch_with_images(stock, side)
    attune.patch(patched, skip_padding=True, fuse_loss=True)
    ours, theirs = patched(**batch).loss, stock(**batch).loss
    assert relative_error(ours, theirs) < 1e-5
    assert gradient_error(gradients_of(patched, ours), gradients_of(stock, theirs)) < 1e-4
    assert attune.stats(patched).paths["loss"].taken == attune.stats(patched).paths["padding"].taken == 1
    with torch.no_grad(), Rows() as fewer:
        patched.eval()(**batch)
    with torch.no_grad(), Rows() as all_rows:
        stock.eval()(**batch)
    assert fewer.count < all_rows.count


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "qwen3_vl"])
def test_the_head_is_evidence_enough(model_type, device, monkeypatch):
    monkeypatch.setattr("optimum.attune.backends.devices.packing_cost", lambda tokens: 0)
    attune.patch(model := build(model_type, device))
    model(**batch_with_images(model, "right"))
    assert attune.stats(model).paths["padding"].taken == 1


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_every_layers_output_on_a_named_backend(model_type, device):
    """Gemma 3n has several streams, and Gemma 4 a head size for each layer."""
    stock = models.build(model_type).to(device)
    attune.patch(patched := copy.deepcopy(stock), "portable", skip_padding=True)
    batch = batch_for(stock, "right")
    ours, theirs = (model(**batch, output_hidden_states=True).hidden_states for model in (patched, stock))
    real = batch["attention_mask"].bool()
    assert attune.stats(patched).paths["padding"].taken == 1
    assert all(relative_error(a[..., real, :], b[..., real, :]) < 1e-4 for a, b in zip(ours, theirs, strict=True))
