"""`patch` and `unpatch` as edits of one instance: reversible, atomic and reported."""

import copy
import json
import pickle
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from optimum.attune import api
from tests.patches.spies import attention_calls
from tests.patches.tiny import assert_matches, batch_for, real_outputs, relative_error, tiny_config, tiny_model


def backends_used(model, batch=None):
    with attention_calls() as calls:
        model(**(batch or batch_for(model)))
    return [call["requested"] for call in calls]


def snapshot(model):
    """The identity of everything that each module and config holds."""
    holders = [*model.modules(), *(m.config for m in model.modules() if hasattr(m, "config"))]
    fields = [(type(holder), name, value) for holder in holders for name, value in sorted(vars(holder).items())]
    tensors = [(name, id(tensor)) for name, tensor in (*model.named_parameters(), *model.named_buffers())]
    return [(kind, name, dict if name == "_buffers" else id(value)) for kind, name, value in fields], tensors


@pytest.mark.parametrize("model_type", ["llama", "bert", "t5", "gemma3"])
def test_unpatch_restores_every_object(model_type):
    model = tiny_model(model_type)
    batch = batch_for(model)
    output, before = real_outputs(model, batch), snapshot(model)
    for _ in range(2):
        attune.patch(model)
    assert model.config._attn_implementation == "attune"
    assert backends_used(model)
    for _ in range(2):
        attune.unpatch(model)
        assert snapshot(model) == before
    assert torch.equal(real_outputs(model, batch), output)


@pytest.mark.parametrize("model_type", ["llama", "bert", "gemma3"])
def test_a_checkpoint_is_the_same_before_and_after_patching(model_type, tmp_path):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "stock")
    state = copy.deepcopy(model.state_dict())
    attune.patch(model, backend="portable")
    model.save_pretrained(tmp_path / "patched")
    assert list(model.state_dict()) == list(state)
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "patched" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
def test_models_that_share_a_config_do_not_switch_together(model_type):
    first = tiny_model(model_type)
    second = type(first)(first.config)
    before = snapshot(second)
    attune.patch(first)
    assert snapshot(second) == before
    assert not backends_used(second)

    third = type(first)(first.config)
    attune.unpatch(first)
    assert backends_used(third)
    assert not backends_used(first)


def test_config_edits_made_while_patched_survive_unpatch():
    model = tiny_model("llama")
    attune.patch(model)
    model.resize_token_embeddings(128)
    attune.unpatch(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (128, "sdpa")
    assert model.model.layers[0].self_attn.config is model.config


def test_the_implementation_can_be_changed_by_hand_while_patched():
    model = tiny_model("llama")
    attune.patch(model)
    model.set_attn_implementation("eager")
    assert not backends_used(model)
    attune.patch(model)
    assert backends_used(model)
    attune.unpatch(model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(("model_type", "default"), [("llama", "sdpa"), ("gpt_oss", "eager"), ("bloom", "eager")])
@pytest.mark.parametrize("patch_first", [False, True])
def test_unpatching_a_model_loaded_by_name_gives_its_default(model_type, default, patch_first):
    model = tiny_model(model_type, "attune")
    if patch_first:
        attune.patch(model)
    attune.unpatch(model)
    assert model.config._attn_implementation == default


def test_a_models_backend_is_its_own_and_outranks_use_backend():
    pinned, free = tiny_model("llama"), tiny_model("llama")
    report = attune.patch(pinned, backend="reference")
    attune.patch(free)
    assert attune.patch(pinned) == report
    with attune.use_backend("portable"):
        assert backends_used(pinned) == ["reference"] * 2
        assert backends_used(free) == ["portable"] * 2
    attune.patch(pinned, backend="portable")
    assert backends_used(pinned) == ["portable"] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(duplicate):
    model = tiny_model("llama", "eager")
    attune.patch(model, backend="portable")
    twin = duplicate(model)
    assert backends_used(twin) == ["portable"] * 2
    attune.unpatch(twin)
    assert twin.config._attn_implementation == "eager"
    assert backends_used(model) == ["portable"] * 2


@pytest.mark.parametrize("patched_before", [False, True])
def test_a_patch_that_fails_leaves_the_model_as_it_was(patched_before, monkeypatch):
    model = tiny_model("bert")
    if patched_before:
        attune.patch(model, backend="portable")
    before = snapshot(model)

    def fail(patcher):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "PATCHES", (*api.PATCHES, fail))
    with pytest.raises(KeyboardInterrupt):
        attune.patch(model, backend="reference")
    assert snapshot(model) == before


def test_bad_arguments_are_named():
    model = tiny_model("llama")
    before = snapshot(model)
    with pytest.raises(attune.BackendError, match=r"backend: unknown backend 'tritn'.*triton"):
        attune.patch(model, backend="tritn")
    assert snapshot(model) == before
    for function in (attune.patch, attune.unpatch):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
            function("openai-community/gpt2")


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [("_attn_implementation", "flash_attention_2", "flash_attention_2"), ("output_attentions", True, "weights")],
)
def test_a_choice_that_attune_cannot_honour_is_kept(field, value, reason):
    model = tiny_model("llama", "eager")
    config = model.config
    setattr(config, field, value)
    entry = attune.patch(model).entries[0]
    assert not entry.applied
    assert reason in entry.detail
    assert model.config is config


def test_the_report_on_a_module_that_holds_several_models():
    models = nn.ModuleDict({"policy": tiny_model("llama"), "reward": tiny_model("bloom"), "head": nn.Linear(2, 2)})
    report = attune.patch(models)
    assert [(entry.path, entry.applied) for entry in report.entries if entry.patch == "attention"] == [
        ("policy.model.layers.0.self_attn", True),
        ("policy.model.layers.1.self_attn", True),
        ("reward.transformer.h.0.self_attention", False),
        ("reward.transformer.h.1.self_attention", False),
    ]
    assert "patched  attention  policy.model.layers.*.self_attn (x2): LlamaAttention" in str(report)
    assert "stock    attention  reward.transformer.h.*.self_attention (x2): BloomAttention" in str(report)
    data = json.loads(json.dumps(report.to_dict()))
    assert (data["version"], data["model"]) == (1, "ModuleDict")
    assert data["entries"][0] == vars(report.entries[0])


def test_a_module_without_attention_is_reported_too():
    assert "the model: Linear: does not use" in str(attune.patch(nn.Linear(2, 2)))


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_trains_merges_and_saves_as_on_stock(patch_first, tmp_path, device):
    def with_lora(patch_before=False):
        base = tiny_model("llama").to(device)
        if patch_before:
            attune.patch(base)
        config = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(base, config)

    stock, patched = with_lora(), with_lora(patch_first)
    if not patch_first:
        attune.patch(patched)
    batch = batch_for(stock)
    untrained = real_outputs(stock, batch)
    assert len(backends_used(patched)) == 2
    for _ in range(2):
        assert_matches(patched, stock, batch)
        for model in (stock, patched):
            torch.optim.SGD(model.parameters(), lr=5.0).step()
    expected = real_outputs(stock, batch)
    assert relative_error(expected, untrained) > 1e-2

    patched.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(tiny_model("llama").to(device), tmp_path)
    merged = patched.merge_and_unload()
    assert len(backends_used(merged)) == 2
    for model in (reloaded, merged):
        assert relative_error(real_outputs(model, batch), expected) < 1e-4


def test_prefix_tuning(device):
    config = peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    stock, patched = (peft.get_peft_model(tiny_model("llama").to(device), config) for _ in range(2))
    attune.patch(patched)
    assert_matches(patched, stock, batch_for(stock))


def test_a_model_wrapped_by_ddp(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        stock, wrapped = tiny_model("bert"), nn.parallel.DistributedDataParallel(tiny_model("bert"))
        attune.patch(wrapped)
        with attention_calls() as calls:
            assert_matches(wrapped, stock, batch_for(stock))
        assert len(calls) == 2
    finally:
        torch.distributed.destroy_process_group()


IMPORTED_FIRST = """
import pickle, sys, torch
from transformers import AttentionInterface
from transformers.models.llama import modeling_llama as llama

def functions():
    return [llama.eager_attention_forward, llama.LlamaAttention.forward, llama.create_causal_mask, torch.nn.Module.to]

before, names = functions(), set(AttentionInterface())
with open(sys.argv[1], "rb") as file:
    model, ids, expected = pickle.load(file)  # imports the package
assert functions() == before
assert set(AttentionInterface()) - names == {"attune"}
assert llama.LlamaModel(llama.LlamaConfig(**model.config.to_dict())).config._attn_implementation == "sdpa"
assert model.config._attn_implementation == "attune"
torch.testing.assert_close(model(ids).logits, expected)
"""


def test_importing_after_the_model_class_only_adds_the_name(tmp_path, pytestconfig):
    model = transformers.LlamaForCausalLM(tiny_config("llama"))
    attune.patch(model)
    ids = batch_for(model)["input_ids"]
    (tmp_path / "model").write_bytes(pickle.dumps((model, ids, model(ids).logits.detach())))
    subprocess.run([sys.executable, "-c", IMPORTED_FIRST, tmp_path / "model"], check=True, cwd=pytestconfig.rootpath)
