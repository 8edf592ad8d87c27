"""`fuse_loss=True` on the families' causal language models."""

import copy
import functools
import inspect
import itertools
import pickle

import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from tests.patches.intruders import SquashedLinears, wrap
from tests.patches.padding import cases
from tests.patches.tiny import batch_for, gradients, relative_error, tiny_model

pytestmark = pytest.mark.usefixtures("_small_chunks")
FAMILIES = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3", "gpt2")},
    **{name: {"final_logit_softcapping": 2.0} for name in ("gemma2", "gemma3_text")},
}


def pair(device, family="llama", **options):
    stock = tiny_model(family, "eager", **FAMILIES[family]).to(device).train()
    fused = copy.deepcopy(stock)
    attune.patch(fused, fuse_loss=True, **options)
    return stock, fused


def labelled(model, padding="right"):
    """No label is scored from a padded position."""
    batch = batch_for(model, padding)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    return {**batch, "labels": batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)}


def assert_same_step(fused, stock, batch, has_logits=False):
    ours, theirs = fused(**batch), stock(**batch)
    assert type(ours) is type(theirs)
    assert set(ours) == set(theirs) - (set() if has_logits else {"logits"})
    assert relative_error(ours.loss, theirs.loss) < 1e-5
    assert relative_error(gradients(fused, ours.loss), gradients(stock, theirs.loss)) < 1e-4


def verdict(model, **options):
    (entry,) = [entry for entry in attune.patch(model, **options).entries if entry.patch == "loss"]
    return entry


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_stock(device, family):
    stock, fused = pair(device, family, skip_padding=True)
    assert verdict(fused).applied
    for padding in ("left", "right", None):
        assert_same_step(fused, stock, labelled(stock, padding))


def test_the_loss_takes_its_keywords(device):
    stock, fused = pair(device, skip_padding=False, fuse_layers=False)
    batch = labelled(stock, None)
    for keywords in (
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50), "output_hidden_states": True},
        {"shift_labels": batch["labels"].flip(1)},
        {"ignore_index": 7, "labels": batch["input_ids"].masked_fill(batch["input_ids"] % 2 == 0, 7)},
    ):
        assert_same_step(fused, stock, {**batch, **keywords})
    by_position = fused(batch["input_ids"], None, None, None, None, batch["labels"])
    assert by_position.logits is None
    torch.testing.assert_close(by_position.loss, stock(**batch).loss)


def test_logits_are_there_whenever_they_may_be_wanted(device):
    stock, fused = pair(device)
    batch = labelled(stock, None)
    expected = stock(**batch).logits
    found = [
        fused(batch["input_ids"]).logits,
        fused(**batch, return_dict=False)[1],
        fused(**batch, logits_to_keep=expected.shape[1]).logits,
        fused.eval()(**batch).logits,
    ]
    assert all(relative_error(logits, expected) < 1e-4 for logits in found)


def _with_hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)


def _with_bias(model):
    model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, model.lm_head.out_features, device=model.device))


def _with_own_loss(model):
    model.loss_function = lambda logits, **unused: logits.square().mean()


def _with_wrapped_head(model):
    model.lm_head.forward = lambda hidden: 2 * nn.Linear.forward(model.lm_head, hidden)


def _with_lora_on_head(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, **options), model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_with_hook, "hooks"),
        (_with_own_loss, "loss_function"),
        (_with_wrapped_head, "wrapped"),
        (functools.partial(_with_lora_on_head, use_dora=True), "lora"),
    ],
)
def test_a_head_changed_after_patching_is_left_stock(device, change, reason):
    stock, fused = pair(device)
    for model in (stock, fused):
        change(model)
    assert_same_step(fused, stock, labelled(stock, None), has_logits=True)
    entry = verdict(fused)
    assert not entry.applied
    assert reason in entry.detail


def _with_saved_head(model):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]), model)
    model.lm_head.modules_to_save.default.weight.data *= 2


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "changes", [[_with_bias], [_with_lora_on_head], [_with_bias, _with_lora_on_head], [_with_saved_head]]
)
def test_a_bias_and_lora_on_the_head_are_fused(device, family, changes):
    stock, fused = pair(device, family)
    for model, change in itertools.product((stock, fused), changes):
        torch.manual_seed(2)
        change(model)
    assert_same_step(fused, stock, labelled(stock))
    assert verdict(fused).applied
    if _with_lora_on_head in changes:
        for model in (stock, fused):
            model.requires_grad_().lm_head.enable_adapters(False)
        assert_same_step(fused, stock, labelled(stock))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
        ("phi", {}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("bert", {}),
        ("roberta", {}),
    ],
)
def test_scaled_biased_routed_and_masked_heads(device, family, fields):
    stock, fused = cases.pair(family, device, "ForMaskedLM" if "bert" in family else None, **fields)
    attune.patch(fused, fuse_loss=True)
    assert_same_step(fused, stock, labelled(stock))


def test_a_forward_that_needs_the_logits_gets_them(device):
    stock, fused = cases.pair("bamba", device, z_loss_coefficient=0.1, mamba_n_heads=8, attn_layer_indices=[1])
    attune.patch(fused, fuse_loss=True)
    assert_same_step(fused, stock, labelled(stock), has_logits=True)
    assert "does more with the logits" in str(attune.stats(fused))


def test_a_change_to_a_class_or_to_torch_is_not_passed_over(device, monkeypatch):
    stock, fused = pair(device)
    batch = labelled(stock, None)
    with SquashedLinears():
        assert_same_step(fused, stock, batch, has_logits=True)
    for owner, change in ((nn.Linear, torch.tanh), (type(stock), lambda it: type(it)(**{**it, "loss": 2 * it.loss}))):
        with monkeypatch.context() as scope:
            wrap(scope, owner, "forward", change)
            assert_same_step(fused, stock, batch, has_logits=True)
            assert not verdict(fused).applied
    assert_same_step(fused, stock, batch)


def test_a_weight_that_is_gathered_on_demand_is_left_stock():
    model = tiny_model("llama")
    model.lm_head.weight.data = torch.empty(0)
    assert "sharded" in verdict(model, fuse_loss=True).detail


def test_lora_in_the_layers_trains_over_a_frozen_head(device):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair(device):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)))
    assert_same_step(models[1], models[0], labelled(models[0]))


def test_other_models_are_reported(monkeypatch):
    assert "no language model" in verdict(nn.Linear(1, 1), fuse_loss=True).detail
    model = tiny_model("llama")
    model.forward = lambda *args, **kwargs: None
    assert "already replaced" in verdict(model, fuse_loss=True).detail
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", lambda self: None)
    assert "not transformers' own" in verdict(tiny_model("llama"), fuse_loss=True).detail


def test_the_switch_is_kept_copied_and_undone(device):
    stock, fused = pair(device)
    batch = labelled(stock)
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    attune.patch(fused)
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_step(model, stock, batch)
    for wanted in (False, None, True):
        attune.patch(fused, fuse_loss=wanted)
        assert_same_step(fused, stock, batch, has_logits=not wanted)
    attune.unpatch(fused)
    assert vars(fused).keys() == vars(stock).keys()
    attune.patch(fused)
    assert_same_step(fused, stock, batch, has_logits=True)


def test_a_named_backend_is_used_where_it_has_the_operation():
    assert "'portable'" in verdict(tiny_model("llama"), backend="portable", fuse_loss=True).detail
    assert "fastest" in verdict(tiny_model("llama"), backend="sdpa", fuse_loss=True).detail


def test_a_compiled_model_is_one_graph(device):
    stock, fused = pair(device)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, stock, {**labelled(stock, None), "use_cache": False})


def test_trainer_accumulates_and_evaluates_as_with_stock(tmp_path, device):
    stock, fused = pair(device)
    batch = labelled(stock)
    rows = [{name: x[row % 3].cpu() for name, x in batch.items()} for row in range(8)]
    outcomes = []
    for model in (stock, fused):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3, optim="sgd",
            learning_rate=0.5, save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=device.type == "cpu",
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        outcomes.append((loss, torch.from_numpy(trainer.predict(rows[:1]).predictions)))
    assert outcomes[1][0] == pytest.approx(outcomes[0][0], rel=1e-4)
    assert relative_error(outcomes[1][1], outcomes[0][1]) < 1e-4
