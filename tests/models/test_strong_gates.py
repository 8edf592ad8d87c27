"""Training from scratch with gates that forget hard, at lengths that end in the middle of a chunk.

Run with `-s` to see the losses.
"""

import json
import random
from pydoc_data.topics import topics

import pytest
import torch

from optimum import attune

# A float32 exp overflows above this, which is what a careless kernel meets within one 16-token block.
OVERFLOW = 88.7


def forgetful_model(name, hidden_size):
    """A model of bytes with heads of 64. Its gates range from mild to forgetting all in one token."""
    sizes = {"vocab_size": 256, "hidden_size": hidden_size, "num_hidden_layers": 2, "use_cache": False}
    if name == "rwkv6":
        model = attune.Rwkv6ForCausalLM(attune.Rwkv6Config(**sizes))
        for block in model.rwkv.blocks:
            torch.nn.init.uniform_(block.attention.time_decay, -1, 6)
    else:
        model = attune.GSAForCausalLM(attune.GSAConfig(**sizes, num_heads=hidden_size // 64))
        for layer in model.model.layers:
            torch.nn.init.normal_(layer.attn.f_proj.weight, std=400 * hidden_size**-0.5)
    return model


def assert_trains(name, device, monkeypatch, *, steps, rows, lengths, hidden_size):
    assert all(length % 64 for length in lengths)
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)  # Python's own manual
    model = forgetful_model(name, hidden_size).to(device).train()
    attune.patch(model, backend="triton" if device.type == "cuda" else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)

    operation, gate_index = ("wkv6", 3) if name == "rwkv6" else ("gsa", 4)
    real_operation, gates = getattr(attune.ops, operation), []

    def spy(*inputs, **options):
        gates[:] = [inputs[gate_index].detach()]
        assert inputs[0].dtype == torch.bfloat16
        return real_operation(*inputs, **options)

    monkeypatch.setattr(attune.ops, operation, spy)

    chooser, losses, all_finite = random.Random(0), [], torch.ones((), dtype=torch.bool, device=device)
    for step in range(steps):
        length = lengths[step % len(lengths)]
        ids = torch.stack([text[start : start + length] for start in chooser.sample(range(len(text) - length), rows)])
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        # One element that is not finite makes the norm so.
        all_finite &= torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    first, *_, last = torch.stack(losses).view(10, -1).mean(1).tolist()
    hard = (gates[0] < -OVERFLOW / 16).float().mean().item()
    print(json.dumps({"model": name, "steps": steps, "first_tenth": first, "last_tenth": last, "hard_gates": hard}))
    assert all_finite
    assert hard > 0.2  # They still are in the last step.
    assert last < 0.9 * first
    if steps >= 100:  # It has learned more than how often each byte occurs.
        assert last < 0.9 * torch.special.entr(text.cpu().bincount() / len(text)).sum()


@pytest.mark.parametrize("name", ["rwkv6", "gsa"])
def test_a_short_run_on_the_cpu(name, monkeypatch):
    assert_trains(name, torch.device("cpu"), monkeypatch, steps=20, rows=2, lengths=(60, 83), hidden_size=64)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rwkv6", "gsa"])
def test_500_steps_through_the_triton_kernels(name, device, monkeypatch):
    assert_trains(name, device, monkeypatch, steps=500, rows=4, lengths=(60, 333, 1001, 3001), hidden_size=256)
