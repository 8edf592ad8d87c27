"""A pretrained model trains on real text through the Triton kernels, and follows stock's loss curve.

ATTUNE_TEST_MODEL names another model or a folder. Run with `-s` to see both curves.
"""

import json
import os
import random
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from optimum import attune
from tests.patches.spies import attention_calls

MODEL = os.environ.get("ATTUNE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M")


def paragraphs():
    """Those of Python's own manual."""
    found = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    return sorted(paragraph for paragraph in found if len(paragraph) > 80)


def padded_batches(steps, rows, max_length):
    """Padded on the right and on the left by turns."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chooser, texts = random.Random(0), paragraphs()
    return [
        tokenizer(
            chooser.sample(texts, rows),
            padding=True,
            padding_side="left" if step % 2 else "right",
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
        )
        for step in range(steps)
    ]


def loss_curve(batches, device, backend):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device).train()
    if backend is not None:
        attune.patch(model, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for batch in batches:
        ids, real = batch.input_ids.to(device), batch.attention_mask.to(device).bool()
        # A row's first token would be predicted from padding, whose output is unspecified.
        labels = ids.masked_fill(~(real & real.roll(1, dims=1)), -100)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=ids, attention_mask=real, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def assert_follows_stock(backend, device, steps, rows, max_length):
    batches = padded_batches(steps, rows, max_length)
    # With left padding, stock's gradients turn NaN on torch 2.11's cuDNN kernel, so it runs on torch's other ones.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        stock = loss_curve(batches, device, None)
    with attention_calls() as calls:
        patched = loss_curve(batches, device, backend)
    print(json.dumps({"model": MODEL, "backend": backend, "stock": stock.tolist(), "patched": patched.tolist()}))

    assert {call["backend"] for call in calls} == {backend}
    assert any(call["key_mask"] is not None for call in calls)
    fifth = steps // 5
    assert patched[-fifth:].mean() < 0.95 * patched[:fifth].mean()
    # bfloat16 rounds to 0.4%, and two runs drift apart from there.
    gap = (patched - stock).abs() / stock
    assert gap.mean() < 0.01
    assert gap.max() < 0.04


@pytest.mark.gpu
def test_training_through_the_triton_kernels_follows_stock(device):
    assert_follows_stock("triton", device, steps=100, rows=8, max_length=192)
