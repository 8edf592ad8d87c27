"""Patched models on the device, against the CPU."""

import contextlib

import pytest
import torch

from optimum import attune
from optimum.attune.integrations.ddp import constants_of
from tests.matrix.cells import AUTOMATIC, model_cells, on_cells
from tests.matrix.models import expected_and_patched, gradients_of, moved, prompts, reward_model, training_step
from tests.patches.constants.models import pair_gradients
from tests.patches.tiny import relative_error


def on_feature(feature):
    return on_cells([cell for cell in model_cells() if cell.feature == feature])


def backend_of(cell):
    return None if cell.backend == AUTOMATIC else cell.backend


@on_feature("training")
def test_logits_and_gradients_match(cell, device):
    expected, patched = expected_and_patched(cell.subject, device, backend_of(cell))
    batch = prompts(expected)
    logits = training_step(patched.train(), moved(batch, device))
    assert logits.device.type == device.type
    assert relative_error(logits.cpu(), training_step(expected.train(), batch)) < 1e-4
    assert relative_error(gradients_of(patched), gradients_of(expected)) < 1e-4


@on_feature("generation")
def test_left_padded_prompts_give_the_same_tokens_with_a_cache(cell, device):
    expected, patched = expected_and_patched(cell.subject, device, backend_of(cell))
    options = prompts(expected) | {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = patched.generate(**moved(options, device), use_cache=True), expected.generate(**options)
    assert ours.sequences.device.type == device.type
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    # A tiny model soon repeats itself, so the tokens alone would show little.
    assert relative_error(torch.stack(ours.logits).cpu(), torch.stack(theirs.logits)) < 1e-4


@contextlib.contextmanager
def with_broadcast(model):
    """Simulated, since not every device has a process group here: each buffer that `patch` leaves in it is written."""

    def run(forward):
        spared = constants_of(model)
        torch.autograd.graph.increment_version([it for name, it in model.named_buffers() if name not in spared])
        return forward()

    yield run


@on_feature("reward pair")
def test_a_reward_pair_survives_the_broadcast_only_when_patched(cell, device):
    model = reward_model().to(device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pair_gradients(model, with_broadcast)
    stock = flat(pair_gradients(model))
    attune.patch(model, backend_of(cell))
    patched = flat(pair_gradients(model, with_broadcast))
    exact = flat(pair_gradients(reward_model().float()))
    assert relative_error(patched, exact) <= 2 * relative_error(stock, exact)


def flat(gradients):
    return torch.cat([gradient.cpu().flatten() for gradient in gradients])
