"""A small Llama learns ragged lines of Python's own manual, and the patched model follows stock's loss curve."""

import copy
from pydoc_data.topics import topics

import torch
import transformers

from optimum import attune
from optimum.attune.backends.devices import round_length
from tests.patches.tiny import relative_error

from .cases import shapes_seen

STEPS, ROWS, LENGTH = 200, 4, 32


def loss_curve(model, batches, masks):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-3, fused=True)
    losses = []
    for ids, mask in zip(batches, masks, strict=True):
        loss = model(ids * mask, attention_mask=mask, labels=ids.masked_fill(~mask, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def test_training_on_ragged_text_follows_stock_in_float32_and_bfloat16(device):
    torch.manual_seed(0)
    manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = torch.tensor(list(manual.encode("ascii", "ignore")))
    batches = text[torch.randint(len(text) - LENGTH, (STEPS, ROWS, 1)) + torch.arange(LENGTH)].to(device)
    masks = (torch.arange(LENGTH) < torch.randint(8, LENGTH, (STEPS, ROWS, 1))).to(device)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    half = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)

    curves = []
    for stock in (copy.deepcopy(half).float(), half):
        patched = copy.deepcopy(stock)
        attune.patch(patched, skip_padding=True)
        with shapes_seen() as seen:
            curves += [loss_curve(model, batches, masks) for model in (patched, stock)]
        assert seen == {(1, round_length(tokens, device)) for tokens in masks.sum((1, 2)).tolist()}
    actual, expected, actual_half, stock_half = curves
    # No model that ignores the context can do better than the entropy of the bytes.
    assert actual[-20:].mean() < 0.9 * torch.special.entr(text.bincount() / len(text)).sum()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    # Rounding alone takes a bfloat16 run away from the float32 one, so stock's own distance is the measure.
    assert relative_error(actual_half, expected) < 2 * relative_error(stock_half, expected)
