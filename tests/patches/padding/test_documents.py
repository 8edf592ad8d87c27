"""A batch that arrives packed gives each document what stock gives it alone."""

import pytest
import torch
import transformers

from optimum import attune
from tests.models.golden import model_of
from tests.patches.rwkv4.tiny import stock_model
from tests.patches.tiny import VOCABULARY, gradients, loss_of, relative_error, stock_and_patched, tiny_model

from .cases import pair

ROWS = ((6, 1, 3), (2, 8))


def packed_batch(stock):
    ids = torch.randint(3, VOCABULARY, (2, 10), generator=torch.Generator().manual_seed(2)).to(stock.device)
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ROWS]).to(stock.device)
    alone = [
        stock(document[None]).logits[0] for row, sizes in zip(ids, ROWS, strict=True) for document in row.split(sizes)
    ]
    return ids, positions, torch.cat(alone).unflatten(0, (2, 10))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert", "mixtral"])
@torch.no_grad()
def test_documents_stay_apart(family, device):
    stock, patched = pair(family, device)
    ids, positions, expected = packed_batch(stock)
    bounds = torch.tensor([0, 6, 7, 10, 12, 20], dtype=torch.int32, device=device)
    calls = [{}, {"use_cache": False}, {"cu_seq_lens_q": bounds}]
    if family != "bert":
        calls += (
            {"attention_mask": torch.ones_like(ids)},
            {"past_key_values": transformers.DynamicCache(config=patched.config)},
        )
    for options in calls:
        assert relative_error(patched(ids, position_ids=positions, **options).logits, expected) < 1e-4, options

    ids, positions, mask = (torch.nn.functional.pad(x, (1, 2)) for x in (ids, positions, torch.ones_like(ids)))
    if family == "bert":  # With a mask, an encoder has segments and no documents.
        expected = stock(ids, attention_mask=mask, position_ids=positions).logits[:, 1:-2]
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


def recurrent_or_tiny(family):
    if family == "falcon_h1":  # Its default state-space sizes take gigabytes.
        return tiny_model(family, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_head=8, mamba_d_state=8, mamba_chunk_size=4)
    return (
        stock_model() if family == "rwkv4" else model_of(family) if family in ("rwkv6", "gsa") else tiny_model(family)
    )


@pytest.mark.parametrize("padding", [(0, 0), (2, 1)])
@pytest.mark.parametrize("family", ["mixtral", "olmo2", "gpt_neo", "falcon_h1", "rwkv4", "rwkv6", "gsa"])
def test_every_causal_model_keeps_documents_apart_beside_a_mask(family, padding, device):
    model = recurrent_or_tiny(family).to(device).eval()
    attune.patch(model)
    ids = torch.randint(3, 20, (1, 14), generator=torch.Generator().manual_seed(2)).to(device)
    positions = torch.cat([torch.arange(8), torch.arange(6)])[None].to(device)
    alone = torch.cat([model(part, use_cache=False).logits for part in ids.split([8, 6], 1)], 1)
    ids, positions, mask = (torch.nn.functional.pad(x, padding) for x in (ids, positions, torch.ones_like(ids)))
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    packed = model(**inputs, position_ids=positions).logits[mask.bool()][None]
    assert relative_error(packed, alone) < 1e-4
    assert relative_error(gradients(model, loss_of(packed)), gradients(model, loss_of(alone))) < 1e-4
    attune.patch(model, split_documents=False)
    assert relative_error(model(**inputs, position_ids=positions).logits[mask.bool()][None], alone) > 1e-2


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize(
    ("positions", "sizes"),
    [
        ([0, 0, 1, 1, 2, 2], [6]),
        ([0, 1, 2, 2, 0, 1], [6]),
        ([0, 1, 2, 3, 2, 3], [6]),
        ([0, 0, 1, 2, 3, 4], [1, 5]),
        ([2, 3, 4, 2, 3, 4], [3, 3]),
        ([7, 8, 0, 1, 2, 3], [2, 4]),
    ],
    ids=str,
)
@torch.no_grad()
def test_which_positions_are_a_packing(positions, sizes, family, device):
    stock, patched = stock_and_patched(family, device)
    ids, positions = torch.arange(3, 9, device=device)[None], torch.tensor([positions], device=device)
    parts = zip(ids.split(sizes, 1), positions.split(sizes, 1), strict=True)
    expected = torch.cat([stock(x, torch.ones_like(x), position_ids=it).logits for x, it in parts], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    assert relative_error(patched(**inputs).logits, expected) < 1e-4
    attune.patch(patched, split_documents=False)
    for call in (inputs, {**inputs, "attention_mask": None}, {**inputs, "attention_mask": None, "use_cache": False}):
        assert relative_error(patched(**call).logits, stock(**call).logits) < 1e-4
