"""Training steps on the simulated card: host reads, and where lazy mode's graphs end."""

import copy

import pytest
import torch

from optimum import attune
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.cells import MODELS
from tests.matrix.models import expected_and_patched, gradients_of, moved, prompts, training_step
from tests.patches.padding.cases import labelled
from tests.patches.tiny import relative_error
from tests.sweep.models import build


@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_nothing_and_ends_its_graphs(name):
    expected, model = expected_and_patched(name, "hpu")
    batch = moved(prompts(expected), "hpu")
    with logged() as log:
        training_step(model.train(), batch)
    assert log.reads == []
    assert ("FusedSDPA" in log.events) == (name in ("Llama", "GPT-2", "Whisper"))
    ends = [index for index, event in enumerate(log.events) if event == "mark_step"]
    if IS_LAZY:
        first_product = next(index for index, event in enumerate(log.events) if "mm" in event or "conv" in event)
        assert ends[0] < first_product
        last_gradient = max(index for index, event in enumerate(log.events) if "backward" in event)
        assert len([end for end in ends if end > last_gradient]) == 1
    else:
        assert ends == []


@pytest.mark.parametrize("name", ["Llama", "RWKV-6", "GSA"])
def test_packed_documents_are_kept_apart_without_a_read(name):
    expected, model = expected_and_patched(name, "hpu")
    batch = {"input_ids": torch.arange(3, 12)[None], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])}
    with logged() as log:
        logits = model(**moved(batch, "hpu"), use_cache=False).logits
        logits.sum().backward()
    assert log.reads == []
    assert relative_error(logits[:, 6:].cpu(), expected(batch["input_ids"][:, 6:]).logits) < 1e-4


@pytest.mark.parametrize("padding", ["right", "left"])
def test_a_hybrids_step_reads_nothing(padding):
    expected = build("qwen3_5_text").train()
    attune.patch(model := copy.deepcopy(expected).to("hpu"))
    batch = labelled(expected, padding) | {"use_cache": False}
    on_card = moved(batch, "hpu")
    with logged() as log:
        model(**on_card).loss.backward()
    expected(**batch).loss.backward()
    assert (log.reads, log.square_masks()) == ([], 0)
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


def test_positions_that_jump_are_read_as_on_stock():
    expected, model = expected_and_patched("Llama", "hpu")
    attune.unpatch(expected)
    batch = {"input_ids": torch.arange(3, 9)[None], "position_ids": torch.tensor([[0, 1, 2, 7, 8, 8]])}
    ours, theirs = (it(**moved(batch, it.device), use_cache=False).logits.cpu() for it in (model, expected))
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize("name", ["mixtral", "t5"])
def test_experts_and_a_learned_bias_follow_the_cpu(name):
    expected, model = expected_and_patched(name, "hpu")
    for one in (model, expected):
        batch = moved(prompts(expected), one.device)
        one.train()(**batch, use_cache=False).logits[:, -1].sin().mean().backward()
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


def test_checkpointing_and_an_optimizer_follow_the_cpu():
    expected, model = expected_and_patched("Llama", "hpu")
    model.gradient_checkpointing_enable()
    for one in (expected, model):
        optimizer = torch.optim.SGD(one.train().parameters(), lr=0.5)
        for _ in range(2):
            training_step(one, moved(prompts(expected), one.device))
            optimizer.step()
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


def test_patching_twice_adds_nothing_and_unpatching_leaves_nothing():
    def fields(model):
        return [(sorted(vars(it)), len(it._forward_hooks), len(it._forward_pre_hooks)) for it in model.modules()]

    stock, model = expected_and_patched("GPT-2", "hpu")
    once = fields(model)
    assert "static shapes" in str(attune.patch(model))
    assert fields(model) == once
    attune.unpatch(model)
    assert fields(model) == fields(stock) != once
