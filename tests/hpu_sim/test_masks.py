"""How many square masks a forward pass gives FusedSDPA, which keeps each for the backward pass."""

import pytest
import torch

from optimum.attune import ops
from optimum.attune.backends.hpu import window
from tests.hpu_sim.log import logged
from tests.matrix.crossing import on_device
from tests.matrix.models import expected_and_patched, gradients_of, moved
from tests.patches.tiny import batch_for, loss_of, relative_error

POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6]])


def step(model, batch):
    logits = model.train()(**moved(batch, model.device), use_cache=False).logits
    loss_of(logits).backward()
    return logits.detach().cpu()


@pytest.mark.parametrize(
    ("name", "padding", "masks"),
    [
        ("Llama", "right", 0),
        ("Llama", "left", 0),
        ("Llama", "ones", 0),
        ("Llama", None, 0),
        ("distilbert", "right", 0),
        ("mistral", "right", 1),
    ],
)
def test_padding_needs_no_square_mask_and_a_window_one(name, padding, masks):
    expected, model = expected_and_patched(name, "hpu")
    batch = batch_for(expected, padding)
    with logged() as log:
        logits = step(model, batch)
    assert (log.events.count("FusedSDPA"), log.square_masks(), log.reads) == (2, masks, [__name__])
    assert relative_error(logits, step(expected, batch)) < 1e-4  # The padded positions too.
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


@pytest.mark.parametrize("checkpoints", [False, True])
def test_documents_get_one_mask_of_a_rows_size_under_autocast(checkpoints):
    expected, model = expected_and_patched("Llama", "hpu")
    if checkpoints:
        model.gradient_checkpointing_enable()
    with logged() as log, torch.autocast("hpu", torch.bfloat16):
        step(model, batch_for(expected, "ones") | {"position_ids": POSITIONS})
    assert (log.events.count("FusedSDPA"), log.square_masks()) == (4 if checkpoints else 2, 1)
    assert log.masks[0].nbytes() == 3 * 11 * 11 * 2


def test_the_documents_of_several_rows_stay_apart():
    expected, model = expected_and_patched("Llama", "hpu")
    batch = batch_for(expected, "right")
    logits = step(model, batch | {"position_ids": POSITIONS})
    alone = step(expected, {name: x[:2, 4:] for name, x in batch.items()})
    assert relative_error(logits[:2, 4:], alone) < 1e-4


@pytest.mark.parametrize(
    ("edge", "switch", "trains", "masks"),
    [(0, "1", False, 0), (1, "1", False, 0), (3, "1", False, 1), (1, "0", False, 1), (1, "1", True, 1)],
    ids=["exclusive", "inclusive", "another meaning", "switched off", "training"],
)
def test_the_kernels_own_window_is_used_once_it_has_shown_its_edge(edge, switch, trains, masks, monkeypatch):
    monkeypatch.setattr("habana_frameworks.torch.hpex.kernels.WINDOW_EDGE", edge)
    monkeypatch.setenv(window.SWITCH, switch)
    window.tried_size.cache_clear()
    q, k, v = (torch.randn(2, 12, 2, 8, requires_grad=trains) for _ in range(3))
    options = {"causal": True, "window": 4, "key_mask": torch.arange(12) < torch.tensor([[12], [5]])}
    with logged() as log:
        found = on_device(ops.attention, torch.device("hpu"), "hpu")(q, k, v, **options)
    assert log.square_masks() == masks
    assert relative_error(found, ops.attention(q, k, v, **options, backend="reference")) < 1e-4


def test_a_bridge_from_before_windows_gets_a_mask(monkeypatch):
    def forward(ctx, *eleven):
        assert len(eleven) == 11
        return later(ctx, *eleven)

    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    later, q = FusedSDPA.forward, torch.ones(1, 12, 1, 8, device="hpu")
    monkeypatch.setattr(FusedSDPA, "forward", staticmethod(forward))
    monkeypatch.setenv(window.SWITCH, "1")
    window.tried_size.cache_clear()
    with logged() as log:
        ops.attention(q, q, q, causal=True, window=4)
    assert (log.events.count("FusedSDPA"), log.square_masks()) == (1, 1)
