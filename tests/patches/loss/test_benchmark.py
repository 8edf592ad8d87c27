"""The whole-model benchmarks' rivals at a toy size."""

from functools import partial

import pytest
import torch

from perf.cases import model_peers, models
from perf.cases.base import Case, Unavailable
from perf.race import race

TOY = models.Size(1, 64, 4, 64, torch.float32, batch=4, length=16, prompt=4)
ONCE = {"min_rounds": 1, "max_rounds": 1, "sample_seconds": 1e-9, "memory": False}


@pytest.mark.parametrize(("trains", "names"), [(True, ["patched", models.FUSED_LOSS]), (False, ["patched"])])
def test_the_unpadded_rivals_agree(device, trains, names):
    outcome = race(Case("toy", "case", None, partial(models.unpadded, TOY, trains), timing=ONCE), device)
    assert outcome.failed == {}
    assert [row.rival for row in outcome.benchmarks if row.role == "ours"] == names


def test_a_twin_shares_only_the_memory_of_the_weights(device):
    stock = models.llama("CausalLM", TOY, device)
    twin = model_peers.twin(stock)
    assert twin.config is not stock.config
    for ours, theirs in zip(twin.parameters(), stock.parameters(), strict=True):
        assert ours is not theirs
        assert ours.data_ptr() == theirs.data_ptr()
    with pytest.raises(Unavailable, match="no such_option"):
        model_peers.patched(stock, print, such_option=True)


def test_a_batch_packed_by_hand_gives_the_same_rewards(device):
    stock = models.llama("SequenceClassification", TOY, device)
    mask = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]], device=device)
    ids = torch.randint_like(mask, 1, 64) * mask
    packed = model_peers.Packed.of(ids, mask)
    assert (packed.bounds.tolist(), packed.longest) == ([0, 2, 6, 7], 4)
    torch.testing.assert_close(packed.rewards(stock), stock(ids, attention_mask=mask).logits)
