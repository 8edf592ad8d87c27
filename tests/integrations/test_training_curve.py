"""SFT and DPO with LoRA, on real text and real weights in bfloat16, follow stock's loss curve.

ATTUNE_TEST_MODEL names another model or a folder. Run with `-s` to see both curves.
"""

import json

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from optimum import attune
from tests.models.test_training_curve import MODEL, paragraphs

STEPS, WINDOW = 200, 10


def rows():
    """A paragraph's first half is the prompt. Its second is the good answer, and that backwards the bad one."""
    for words in (it.split()[:120] for it in paragraphs()):
        prompt, answer = words[: len(words) // 2], words[len(words) // 2 :]
        yield {"prompt": " ".join(prompt), "chosen": " " + " ".join(answer), "rejected": " " + " ".join(answer[::-1])}


def loss_curve(kind, output, is_patched):
    datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
    data = [{"text": it["prompt"] + it["chosen"]} for it in rows()] if kind == "SFT" else list(rows())
    settings = {"max_steps": STEPS, "logging_steps": WINDOW, "learning_rate": 2e-4 if kind == "SFT" else 4e-5}
    transformers.set_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16),
        args=getattr(trl, f"{kind}Config")(
            str(output), **settings, save_strategy="no", report_to=[], disable_tqdm=True
        ),
        train_dataset=datasets.Dataset.from_list(data),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if is_patched:
        attune.patch(trainer)
    trainer.train()
    return torch.tensor([log["loss"] for log in trainer.state.log_history if "loss" in log]), attune.stats(
        trainer
    ).paths


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_loss_follows_stock(kind, tmp_path):
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN's turns NaN on some padded batches.
        stock, _ = loss_curve(kind, tmp_path, is_patched=False)
    patched, paths = loss_curve(kind, tmp_path, is_patched=True)
    print(json.dumps({"trainer": kind, "model": MODEL, "stock": stock.tolist(), "patched": patched.tolist()}))
    assert (
        min(paths[name].taken for name in ("padding", "layers", "loss", *["prefixes"] * (kind == "DPO"))) > 0.9 * STEPS
    )
    assert patched[-2:].mean() < 0.95 * patched[:2].mean()
    gap = (patched - stock).abs() / stock
    assert gap.mean() < 0.01
    assert gap.max() < 0.04
