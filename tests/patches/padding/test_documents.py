"""A batch that arrives packed gives each document what stock gives it alone."""

import pytest
import torch
import transformers

from optimum import attune
from tests.patches.tiny import VOCABULARY, relative_error

from .cases import pair

ROWS = ((6, 1, 3), (2, 8))


def packed_batch(stock):
    ids = torch.randint(3, VOCABULARY, (2, 10), generator=torch.Generator().manual_seed(2)).to(stock.device)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ROWS]).to(stock.device)
    alone = [
        stock(document[None]).logits[0] for row, sizes in zip(ids, ROWS, strict=True) for document in row.split(sizes)
    ]
    return ids, positions, torch.cat(alone).unflatten(0, (2, 10))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert"])
@torch.no_grad()
def test_documents_stay_apart(family, device):
    stock, patched = pair(family, device)
    ids, positions, expected = packed_batch(stock)
    bounds = torch.tensor([0, 6, 7, 10, 12, 20], dtype=torch.int32, device=device)
    calls = [{}, {"use_cache": False}, {"attention_mask": torch.ones_like(ids)}, {"cu_seq_lens_q": bounds}]
    if family != "bert":
        calls.append({"past_key_values": transformers.DynamicCache(config=patched.config)})
    for options in calls:
        assert relative_error(patched(ids, position_ids=positions, **options).logits, expected) < 1e-4, options

    ids, positions, mask = (torch.nn.functional.pad(x, (1, 2)) for x in (ids, positions, torch.ones_like(ids)))
    for skips in (True, False):
        attune.patch(patched, skip_padding=skips)
        assert (
            relative_error(patched(ids, attention_mask=mask, position_ids=positions).logits[:, 1:-2], expected) < 1e-4
        )


@torch.no_grad()
def test_documents_stay_apart_when_compiled(device):
    stock, patched = pair("llama", device, num_hidden_layers=1)
    ids, positions, expected = packed_batch(stock)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    ids, positions, mask = (torch.nn.functional.pad(x, (1, 2)) for x in (ids, positions, torch.ones_like(ids)))
    assert relative_error(compiled(ids, attention_mask=mask, position_ids=positions).logits[:, 1:-2], expected) < 1e-4


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_gap_in_the_positions_means_what_it_means_to_stock(use_cache, device):
    stock, patched = pair("llama", device)
    ids = torch.arange(3, 9, device=device)[None]
    options = {"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]], device=device), "use_cache": use_cache}
    assert relative_error(patched(ids, **options).logits, stock(ids, **options).logits) < 1e-4
