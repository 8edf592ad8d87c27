"""Stock and patched pairs of any head, and a way to see how many tokens their layers get."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

from optimum import attune
from optimum.attune.patches.attention import forward
from optimum.attune.runtime import graphs
from tests.patches.spies import on_passes
from tests.patches.tiny import LENGTH, batch_for, relative_error, tiny_config

DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2")
FAMILIES = (*DECODERS, "bert")
PACKED, PADDED = {(1, LENGTH + 7 + 3)}, {(3, LENGTH)}
WITH_TWO_READ = {(1, LENGTH + 7 + 3 + 2)}  # Each short row has a padded position that is read.


def pair(family, device, head=None, skip_padding=True, **fields):
    head = head or ("ForMaskedLM" if family == "bert" else "ForCausalLM")
    torch.manual_seed(0)
    auto = getattr(transformers, "AutoModel" + ("" if head == "base" else head))
    # Stock sdpa drops Gemma 2's soft cap.
    stock = auto.from_config(tiny_config(family, **fields), attn_implementation="eager" if family == "gemma2" else None)
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    patched = copy.deepcopy(stock.to(device).train())
    attune.patch(patched, skip_padding=skip_padding)
    return stock, patched


def labelled(model, padding):
    """A batch whose labels are all scored from real tokens."""
    batch = batch_for(model, padding)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    return {**batch, "labels": batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)}


@contextlib.contextmanager
def shapes_seen():
    """The set of (B, T) that attention is called with, on the ordinary path: a recording rounds its row up."""
    shapes, attend = set(), forward._attend

    def spy(module, query, *rest):
        shapes.add((query.shape[0], query.shape[2]))
        return attend(module, query, *rest)

    def passes_spy(module, q, mask, options):
        shapes.add((len(q), (mask if mask.shared is None else mask.shared[1]).key_count))

    with (
        mock.patch.object(forward, "_attend", spy),
        on_passes(passes_spy),
        mock.patch.object(graphs, "records_training", return_value=False),
    ):
        yield shapes


def assert_same_step(patched, stock, batch, shapes):
    """The loss and each parameter's gradient agree, and the patched layers ran on `shapes`."""
    for model in (patched, stock):
        model.zero_grad()
    with shapes_seen() as seen:
        ours = patched(**batch).loss
        ours.backward()
    theirs = stock(**batch).loss
    theirs.backward()
    assert seen == shapes
    assert relative_error(ours, theirs) < 1e-5
    for (name, actual), expected in zip(patched.named_parameters(), stock.parameters(), strict=True):
        assert (actual.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            # The floor is for a key's bias, whose gradient is zero but for rounding.
            assert (actual.grad - expected.grad).norm() <= 1e-4 * expected.grad.norm() + 1e-7, name


def assert_same_tokens(patched, stock, batch, shapes):
    with shapes_seen() as seen:
        ours = patched(**batch)[0]
    real = batch["attention_mask"].bool()
    assert seen == shapes
    assert ours.isfinite().all()
    assert relative_error(ours[real], stock(**batch)[0][real]) < 1e-4
