"""The bridge's fused norm and rotary embedding, on the simulated card."""

import copy

import pytest
import torch

from optimum import attune
from tests.hpu_sim.log import logged
from tests.patches.tiny import batch_for, gradients, loss_of, relative_error, tiny_model


@pytest.mark.parametrize(
    ("family", "fields", "norms", "dtype", "limit"),
    [
        ("qwen3", {}, 9, torch.float32, 1e-4),
        ("phi3", {"partial_rotary_factor": 0.5}, 5, torch.float32, 1e-4),
        ("gemma3_text", {}, 13, torch.float32, 1e-4),
        ("glm4", {}, 9, torch.float32, 1e-4),  # Its rotary pairs are neighbours.
        ("mixtral", {}, 5, torch.float32, 1e-4),
        ("gemma", {}, 5, torch.bfloat16, 5e-2),
    ],
)
def test_a_model_uses_both_and_follows_the_cpu(family, fields, norms, dtype, limit):
    stock = tiny_model(family, **fields).to(dtype)
    model = copy.deepcopy(stock)
    attune.patch(model)
    ids = batch_for(stock, None)["input_ids"]
    with logged() as log:
        ours = model.to("hpu")(ids.to("hpu")).logits
    theirs = stock(ids).logits
    assert (log.events.count("FusedRMSNorm"), log.events.count("RotaryPosEmbedding")) == (norms, 4)
    assert relative_error(ours.cpu(), theirs) < limit
    assert relative_error(gradients(model, loss_of(ours)).cpu(), gradients(stock, loss_of(theirs))) < limit
