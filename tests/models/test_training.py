"""RWKV-6 and GSA under gradient checkpointing, PEFT, Trainer and `patch`."""

import copy
import math

import peft
import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.backends.reference import ReferenceBackend
from tests.models.golden import GOLDEN, KINDS, assert_close, model_of, random_ids
from tests.patches.tiny import gradients, loss_of, relative_error

both_models = pytest.mark.parametrize("name", ["rwkv6", "gsa"])


class Counting(ReferenceBackend):
    name = "counting"
    calls = 0

    def wkv6(self, *inputs, **options):
        self.calls += 1
        return super().wkv6(*inputs, **options)

    def gsa(self, *inputs, **options):
        self.calls += 1
        return super().gsa(*inputs, **options)


@pytest.fixture
def counting(monkeypatch):
    monkeypatch.setitem(registry.all_backends(), Counting.name, Counting())
    return registry.all_backends()[Counting.name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_keeps_the_state_the_gradients_and_the_backend(kind, reentrant, counting):
    model, ids = model_of(kind).train(), random_ids(2, 9)
    mask = torch.arange(9) >= torch.tensor([[0], [2]])

    def loss():
        with attune.use_backend("counting"):
            state = model(ids[:, :5], attention_mask=mask[:, :5]).state
            return loss_of(model(ids[:, 5:], attention_mask=mask, state=state).logits)

    expected = gradients(model, loss())
    counting.calls = 0
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert relative_error(gradients(model, loss()), expected) < 1e-5
    assert counting.calls == 8  # two layers, two segments, each run again in the backward pass


@both_models
def test_patch_ties_one_model_to_a_backend_and_reports_each_layer(name, counting):
    model, other, ids = model_of(name), model_of(name), random_ids(1, 3)
    attune.patch(model, backend="counting")
    report = attune.patch(model)
    operation, path = {"rwkv6": ("wkv6", "rwkv.blocks.{}.attention"), "gsa": ("gsa", "model.layers.{}.attn")}[name]
    entries = [it for it in report.entries if it.applied and it.patch not in ("decoding", "padding")]
    assert [(it.patch, it.path) for it in entries] == [(operation, path.format(index)) for index in range(2)]
    assert all("backend 'counting'" in entry.detail for entry in entries)
    with attune.use_backend("reference"):
        model(ids), other(ids), copy.deepcopy(model)(ids)
    assert counting.calls == 4
    attune.unpatch(model)
    model(ids)
    assert counting.calls == 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_fresh_model_starts_near_uniform_and_every_parameter_learns(kind):
    config = model_of(kind).config
    config.num_hidden_layers, config.initializer_range = 8, 0.02
    model, ids = attune.AutoModelForCausalLM.from_config(config), random_ids(4, 16)
    output = model(ids, labels=ids, output_hidden_states=True)
    output.loss.backward()
    assert output.loss.item() == pytest.approx(math.log(96), abs=0.3)
    assert max(hidden.std() for hidden in output.hidden_states) < 2
    assert {type(module) for module in model.modules() if isinstance(module, torch.nn.Linear)} == {torch.nn.Linear}
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_a_learned_state_starts_as_no_change_and_trains_alone():
    model, ids = model_of("rwkv6").requires_grad_(False), random_ids(2, 6)
    before = model(ids, labels=ids).loss
    model.add_learned_state()
    loss = model(ids, labels=ids).loss
    assert_close(loss, before)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert model(ids, labels=ids).loss < before
    with pytest.raises(ValueError, match="learned state cannot start packed documents"):
        model(ids[:1], cu_seqlens=torch.tensor([0, 2, 6]))


@pytest.mark.parametrize(("name", "whole"), [("rwkv6", ["head"]), ("gsa", ["lm_head"]), ("gsa-2024", None)])
def test_lora_trains_saves_merges_and_generates(name, whole, tmp_path):
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=whole)
    model, ids = peft.get_peft_model(model_of(name), lora), random_ids(2, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses = []
    for _ in range(3):
        losses.append(model(input_ids=ids, labels=ids).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)

    logits, tokens = model(input_ids=ids).logits, model.generate(input_ids=ids[:1], max_new_tokens=3)
    model.save_pretrained(tmp_path)
    copies = [peft.PeftModel.from_pretrained(model_of(name), tmp_path), model.merge_and_unload()]
    if whole is None:  # From an adapter's folder, transformers 5.17 loses `modules_to_save` for every model.
        copies.append(attune.AutoModelForCausalLM.from_pretrained(tmp_path))
    for same in copies:
        assert_close(same(ids).logits, logits)
        assert_close(same.generate(input_ids=ids[:1], max_new_tokens=3), tokens)


@both_models
def test_a_tuned_prompt_is_read_once_when_generating(name):
    model, ids = model_of(name), random_ids(1, 4)
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    output = tuned.generate(
        input_ids=ids, max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True
    )
    assert_close(torch.stack(output.logits, dim=1), tuned(input_ids=output.sequences[:, :-1]).logits[:, -3:])


@both_models
@pytest.mark.parametrize("loader", [attune.AutoModelForCausalLM, attune.AutoModelForSequenceClassification])
def test_trainer_takes_the_same_step_with_and_without_accumulation(name, loader, tmp_path):
    rows = []
    for index, ids in enumerate(random_ids(4, 8)):
        mask = torch.arange(8) < 2 * index + 2  # The halves of the batch score different numbers of tokens.
        labels = ids.masked_fill(~mask, -100) if loader is attune.AutoModelForCausalLM else index % 2
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    start, steps = loader.from_pretrained(GOLDEN / name), []
    for size in (4, 1):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=4 // size,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(copy.deepcopy(start), arguments, train_dataset=rows)
        trainer.train()
        pairs = zip(trainer.model.parameters(), start.parameters(), strict=True)
        steps.append(torch.cat([(after - before).flatten() for after, before in pairs]))
    assert relative_error(*steps) < 1e-4
    trainer.model.config.use_cache = True
    assert len(trainer.predict(rows).predictions) == 4  # the logits, with no cache beside them
