"""Rows that begin alike: the layers get each distinct token once, and everything is as on stock."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

from optimum import attune
from optimum.attune.runtime.sharing import first_occurrences, may_repeat
from tests.patches.padding.cases import assert_same_step, pair
from tests.patches.spies import host_reads_and_copies
from tests.patches.tiny import relative_error
from tests.sweep.fast_paths import Rows

# Two prompts, in no order. One row is all of another's beginning, and one repeats another.
ROWS = [[5, 6, 7, 8, 9, 10], [20, 21, 22, 23], [5, 6, 7, 11], [20, 21, 22, 24, 25], [5, 6, 7], [20, 21, 22, 23]]
DISTINCT, REAL = 13, 26


def batch_of(device, rows=ROWS, left=0):
    """`left` pads every row's prompt, as GRPO does."""
    ids = torch.tensor([[0] * left + row + [0] * (6 - len(row)) for row in rows], device=device)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids * ids.roll(1, 1) == 0, -100),
    }


def tokens_in_the_layers(model, batch):
    """From the rows of all products, of which the head's has the batch's shape."""
    with Rows() as counted:
        model(**batch)
    with Rows() as single:
        model(input_ids=batch["input_ids"][:1, -1:])
    return (counted.count - batch["input_ids"].numel()) / (single.count - 1)


@pytest.mark.parametrize("left", [0, 2])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "olmo2"])
def test_a_step_is_stocks_on_the_distinct_tokens(family, left, device):
    stock, patched = pair(family, device)
    batch = batch_of(device, left=left)
    assert_same_step(patched, stock, batch, {(1, REAL)})
    assert tokens_in_the_layers(patched, batch) == DISTINCT


def test_without_padding_or_a_mask_no_evidence_is_needed(device, monkeypatch):
    monkeypatch.setattr("optimum.attune.backends.devices.packing_cost", lambda tokens: 0)
    stock, patched = pair("llama", device, "base", skip_padding=None)
    ids = batch_of(device)["input_ids"][:, :3]
    ours, theirs = (model(ids, output_hidden_states=True, use_cache=True) for model in (patched, stock))
    assert attune.stats(patched).paths["prefixes"].taken == 1
    assert max(map(relative_error, ours.hidden_states, theirs.hidden_states)) < 1e-5
    following = (
        model(ids[:, :1], past_key_values=it.past_key_values)[0] for model, it in ((patched, ours), (stock, theirs))
    )
    assert relative_error(*following) < 1e-5


def test_layers_that_are_told_to_look_both_ways_share_nothing(device):
    models = pair("llama", device, "base")
    for model in models:
        model.layers[1].self_attn.is_causal = False
    ids = batch_of(device)["input_ids"][:, :4].clamp(min=1)
    assert relative_error(*(model(ids)[0] for model in models[::-1])) < 1e-5
    assert attune.stats(models[1]).paths["prefixes"].taken == 0


def test_an_encoder_whose_config_has_use_cache_shares_nothing_and_still_skips_padding(device):
    stock, patched = pair("openai_privacy_filter", device, "base")
    batch = batch_of(device)
    real = batch["attention_mask"].bool()
    assert relative_error(*(model(batch["input_ids"], real)[0][real] for model in (patched, stock))) < 1e-5
    paths = attune.stats(patched).paths
    assert (paths["prefixes"].taken, paths["padding"].taken) == (0, 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_experts_with_their_loss(reentrant, device):
    stock, patched = pair("mixtral", device, output_router_logits=not reentrant, router_aux_loss_coef=0.5)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(patched, stock, batch_of(device) | {"use_cache": False}, {(1, REAL)})
    assert attune.stats(patched).paths["prefixes"].taken == 1


def test_documents_of_one_row_share_too_and_other_positions_do_not(device):
    stock, patched = pair("llama", device)
    ids = torch.tensor([ROWS[0] + ROWS[2]], device=device)
    batch = {
        "input_ids": ids,
        "labels": ids,
        "position_ids": ids.new_tensor([[*range(6), *range(4)]]),
        "use_cache": False,
    }
    assert_same_step(patched, stock, batch, {(1, 10)})
    assert attune.stats(patched).paths["prefixes"].taken == 1
    shifted = batch_of(device) | {
        "position_ids": torch.arange(6, device=device) * torch.arange(1, 7, device=device)[:, None] + 1
    }
    shifted["position_ids"] += torch.arange(6, device=device)[:, None]
    assert_same_step(patched, stock, shifted, {(1, REAL)})
    assert attune.stats(patched).paths["prefixes"].taken == 1


def _noisy_embeddings(model):
    model.get_input_embeddings().register_forward_hook(lambda module, args, out: out + torch.rand_like(out))


@pytest.mark.parametrize(
    ("family", "fields", "change", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, None, "dropout"),
        ("gpt2", {"resid_pdrop": 0.1}, None, "dropout"),
        ("mixtral", {"router_jitter_noise": 0.1}, None, "noise"),
        ("llama", {}, _noisy_embeddings, "hook"),
    ],
)
def test_copies_that_would_differ_are_not_shared(family, fields, change, reason, device):
    _, patched = pair(family, device, **fields)
    if change:
        change(patched)
    patched(**batch_of(device))
    (given,) = (prefixes := attune.stats(patched).paths["prefixes"]).not_taken
    assert (prefixes.taken, reason in given) == (0, True)
    patched.eval()(**batch_of(device))
    assert attune.stats(patched).paths["prefixes"].taken == (change is None)


def test_a_mask_that_the_model_uses_as_a_tensor_is_the_trees(device, monkeypatch):
    monkeypatch.setattr("optimum.attune.runtime.mask.Mask.may_be_edited", lambda mask: mask.shared is not None)
    stock, patched = pair("mistral", device)
    assert_same_step(patched, stock, batch_of(device), {(1, DISTINCT)})


@pytest.mark.gpu
def test_they_are_found_within_the_one_read(device):
    _, patched = pair("llama", device)
    patched(**batch_of(device))
    with host_reads_and_copies() as reads:
        patched(**batch_of(device))
    assert (reads.count, attune.stats(patched).paths["prefixes"].taken) == (1, 2)


@hypothesis.settings(derandomize=True, database=None, max_examples=100)
@hypothesis.given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=5), min_size=1, max_size=6))
def test_each_distinct_prefix_has_exactly_one_source(rows):
    prefixes = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    sources = first_occurrences(np.concatenate(rows)[:, None], np.cumsum([0, *map(len, rows)]))
    assert [prefixes[it] for it in sources] == prefixes
    assert len(set(sources)) == len(set(prefixes))
    assert (sources[sources] == sources).all()


@hypothesis.settings(derandomize=True, database=None, max_examples=200)
@hypothesis.given(st.lists(st.lists(st.sampled_from([1, 2]), min_size=1, max_size=6), min_size=1, max_size=4))
def test_the_quick_look_misses_no_sharing(rows):
    repeats = sum(map(len, rows)) - len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    ids, bounds = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    assert [may_repeat(ids, bounds, least) for least in range(1, repeats + 1)] == [True] * repeats


def test_the_quick_look_rules_out_rows_that_share_only_their_first_token():
    ids, bounds = np.array([1, 5, 6, 1, 7, 6, 1, 8]), np.array([0, 3, 6, 8])
    assert [may_repeat(ids, bounds, least) for least in (2, 3)] == [True, False]
