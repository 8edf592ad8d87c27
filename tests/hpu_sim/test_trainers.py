"""Trainer and TRL's trainers on the simulated card, against stock on the CPU."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from optimum import attune
from tests.hpu_sim.log import logged
from tests.patches.tiny import relative_error

pytest.importorskip("trl")
from peft import LoraConfig, get_peft_model

from tests.integrations import trainers


def plain_trainer(folder, output, route, lora, **settings):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    rows = [torch.arange(3, 3 + length).tolist() for length in (5, 9, 12, 7)]
    arguments = transformers.TrainingArguments(
        str(output), max_steps=2, optim="sgd", learning_rate=0.1, save_strategy="no", report_to=[], **settings
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, collator, [{"input_ids": row} for row in rows])
    if route:
        attune.patch(trainer)
    return trainer


def build(kind, folder, output, lora, on_card, **settings):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings |= {"use_cpu": not on_card, "per_device_train_batch_size": 2, "dataloader_pin_memory": False}
    if kind == "DPO":  # Its constructor loads a reference model and changes its mode, before `patch` can reach it.
        settings["model_init_kwargs"] = {"use_kernels": False}
    arguments = folder, output, "trainer" if on_card else None, lora
    return plain_trainer(*arguments, **settings) if kind == "Trainer" else trainers.build(kind, *arguments, **settings)


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO", "Reward"])
def test_the_update_is_the_cpus_and_the_model_reads_nothing(kind, lora, folder, tmp_path):
    expected = trainers.update(build(kind, folder, tmp_path, lora, on_card=False))
    trainer = build(kind, folder, tmp_path, lora, on_card=True)
    with logged() as log:
        found = trainers.update(trainer)
    assert (trainer.model.device.type, bool(expected.any())) == ("hpu", True)
    assert relative_error(found, expected) < 2e-4
    # A trainer reads its own loss and metrics, to log them.
    own = {"transformers.trainer", f"trl.trainer.{kind.lower()}_trainer", trainers.__name__}
    assert (set(log.reads) - own, log.square_masks()) == (set(), 0)
    assert {"FusedSDPA", "FusedRMSNorm", "RotaryPosEmbedding"} <= set(log.events)
    paths = attune.stats(trainer).paths
    assert paths["shapes"].taken > 0
    assert kind == "Reward" or (paths["loss"].taken >= 2 and not paths["loss"].not_taken)


def test_mixed_precision_trains_and_resumes(folder, tmp_path):
    saving = {"bf16": True, "save_strategy": "steps", "save_steps": 1}
    (whole := build("SFT", folder, tmp_path, True, on_card=True, **saving)).train()
    with logged() as log:
        (resumed := build("SFT", folder, tmp_path, True, True, bf16=True)).train(str(tmp_path / "checkpoint-1"))
    assert {shapes[0][1] for name, shapes in log.shapes if name == "FusedSDPA"} == {torch.bfloat16}
    assert relative_error(trainers.weights(resumed), trainers.weights(whole)) < 1e-5
