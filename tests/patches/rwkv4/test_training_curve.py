"""A small RWKV-4 learns the bytes of Python's own manual, and the patched model follows stock's loss curve."""

import copy
from pydoc_data.topics import topics

import torch
import transformers

from optimum import attune
from tests.patches.rwkv4.tiny import wkv4_calls

STEPS, ROWS, LENGTH, LAYERS = 60, 8, 32, 2


def loss_curve(model, batches):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3)
    losses = []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def test_training_on_real_text_follows_stock(device):
    manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = torch.tensor(list(manual.encode()))
    batches = text[torch.randint(len(text) - LENGTH, (STEPS, ROWS, 1)) + torch.arange(LENGTH)].to(device)
    config = transformers.RwkvConfig(vocab_size=256, hidden_size=48, num_hidden_layers=LAYERS)
    stock = transformers.RwkvForCausalLM(config).to(device)
    patched = copy.deepcopy(stock)
    attune.patch(patched)

    expected = loss_curve(stock, batches)
    with wkv4_calls() as calls:
        actual = loss_curve(patched, batches)
    assert len(calls) == STEPS * LAYERS
    # No model that ignores the context can do better than the entropy of the bytes.
    assert actual[-10:].mean() < 0.9 * torch.special.entr(text.bincount() / len(text)).sum()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    # A loss this early hardly depends on the recurrence's own parameters, so they are compared too.
    for ours, theirs in zip(patched.rwkv.blocks, stock.rwkv.blocks, strict=True):
        for name in ("time_decay", "time_first"):
            torch.testing.assert_close(
                getattr(ours.attention, name), getattr(theirs.attention, name), rtol=0, atol=2e-3
            )
