"""The formats that RWKV-6 and GSA load, and what they refuse."""

import json
import re
import sys
from fractions import Fraction

import pytest
import torch
import transformers

from optimum import attune
from tests.models.golden import (
    GOLDEN,
    KINDS,
    assert_close,
    assert_gives_golden_logits,
    expected_of,
    golden_fields,
    golden_tensors,
    model_of,
    random_ids,
    write_checkpoint,
)
from tests.models.gsa_oracle import gsa_logits

load = attune.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("name", ["rwkv6", "gsa", "gsa-2024"])
def test_logits_and_states_match_the_golden_data(name, device):
    expected = expected_of(name)
    with torch.no_grad():
        output = load(GOLDEN / name).to(device)(expected["input_ids"].to(device))
    assert_close(output.logits, expected["logits"])
    if name == "rwkv6":
        assert_close(output.state, [expected[f"state.{part}"] for part in ("att_shift", "wkv", "ffn_shift")])
    if name == "gsa":
        layers = [[expected[f"state.{index}.{part}"] for index in range(2)] for part in ("hk", "hv")]
        assert_close(output.state, [torch.stack(parts, dim=-1) for parts in layers])


@pytest.mark.parametrize(("name", "prefix"), [("rwkv6", "Rwkv6"), ("gsa", "GSA")])
@pytest.mark.parametrize("task", ["", "ForCausalLM", "ForSequenceClassification"])
def test_transformers_own_loaders_find_each_class(name, prefix, task):
    if "fla.models" in sys.modules:
        pytest.skip("flash-linear-attention shares these model types once it is imported")
    model, info = getattr(transformers, f"AutoModel{task}").from_pretrained(GOLDEN / name, output_loading_info=True)
    assert type(model) is getattr(attune, prefix + (task or "Model"))
    assert set(info["missing_keys"]) == ({"score.weight"} if "Classification" in task else set())
    assert not info["unexpected_keys"]
    assert_close(model.base_model.state_dict(), model_of(name).base_model.state_dict(), atol=0)


@pytest.mark.parametrize("trust", [None, True])
def test_a_hub_repository_loads_from_its_pickle_without_its_code(trust, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    auto_map = {"AutoConfig": "remote.Rwkv6Config", "AutoModelForCausalLM": "remote.Rwkv6ForCausalLM"}
    fields = {**golden_fields("rwkv6"), "auto_map": auto_map, "num_attention_heads": 64}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    (tmp_path / "remote.py").write_text("raise AssertionError('the remote code ran')")
    torch.save(golden_tensors("rwkv6"), tmp_path / "pytorch_model.bin")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=trust)
    assert_gives_golden_logits(model, "rwkv6")
    model.save_pretrained(tmp_path / "saved")
    assert "auto_map" not in json.loads((tmp_path / "saved" / "config.json").read_text())


def pth_tensors():
    tensors = {}
    for name, tensor in golden_tensors("rwkv6").items():
        for hub, short in (("embeddings", "emb"), ("pre_ln", "ln0"), ("attention", "att"), ("feed_forward", "ffn")):
            name = name.replace(hub, short)
        tensors[name.removeprefix("rwkv.")] = tensor
    return tensors


def saved_pth(folder, tensors):
    torch.save(tensors, folder / "finch.pth")
    return folder / "finch.pth"


def test_a_pth_file_loads_without_a_config(tmp_path):
    path = saved_pth(tmp_path, pth_tensors())
    for model in (load(path), attune.Rwkv6ForCausalLM.from_pretrained(str(path), config=GOLDEN / "rwkv6")):
        assert_gives_golden_logits(model, "rwkv6")
        assert model.name_or_path == str(path)
    assert model.generate(random_ids(1, 3), max_new_tokens=2, min_new_tokens=2).shape == (1, 5)


def test_a_pth_file_takes_the_usual_keywords(tmp_path):
    path = saved_pth(tmp_path, {name: tensor.bfloat16() for name, tensor in pth_tensors().items()})
    assert attune.AutoModel.from_pretrained(path).dtype == torch.bfloat16
    classifier = attune.AutoModelForSequenceClassification.from_pretrained(
        path, num_labels=3, pad_token_id=0, dtype=torch.float32, device_map="cpu"
    )
    assert (classifier.score.out_features, classifier.config.pad_token_id, classifier.dtype) == (3, 0, torch.float32)


def test_a_model_does_not_change_with_the_pth_file_that_it_came_from(tmp_path):
    model = load(saved_pth(tmp_path, pth_tensors()))
    saved_pth(tmp_path, {name: tensor * 0 for name, tensor in pth_tensors().items()})
    assert_gives_golden_logits(model, "rwkv6")


def test_a_tuned_state_is_the_first_memory_transposed(tmp_path):
    stored = torch.randn(2, 4, 16, 16)  # [L, H, V, K]
    tuned = {**pth_tensors(), **{f"blocks.{index}.att.time_state": stored[index] for index in range(2)}}
    ids = random_ids(2, 7)
    expected = model_of("rwkv6")(ids, state=[None, stored.permute(1, 3, 2, 0)[None], None]).logits
    model = load(saved_pth(tmp_path, tuned))
    model.save_pretrained(tmp_path / "saved")
    for loaded in (model, load(tmp_path / "saved")):
        first = loaded(ids[:, :4])
        assert_close(torch.cat([first.logits, loaded(ids[:, 4:], state=first.state).logits], dim=1), expected)


def test_low_rank_sizes_come_from_the_tensors(tmp_path):
    config = attune.Rwkv6Config(**golden_fields("rwkv6"), mix_rank=3, decay_rank=5)
    tensors = attune.Rwkv6ForCausalLM(config).state_dict()
    assert_close(load(write_checkpoint(tmp_path, golden_fields("rwkv6"), tensors)).state_dict(), tensors, atol=0)


@pytest.mark.parametrize(("size", "width", "ranks"), [(2560, 8960, (32, 64)), (4096, 14336, (64, 128))])
def test_published_sizes_give_the_published_shapes(size, width, ranks):
    with torch.device("meta"):
        block = attune.Rwkv6Model(attune.Rwkv6Config(hidden_size=size, num_hidden_layers=1)).blocks[0]
    assert block.feed_forward.key.out_features == width
    assert (block.attention.time_maa_w2.shape[1], block.attention.time_decay_w2.shape[0]) == ranks


def test_gsa_loads_the_2024_norms_beside_a_separate_up_projection(tmp_path):
    tensors = {re.sub(r"(attn|mlp)_norm", r"\1.norm", name): it for name, it in golden_tensors("gsa").items()}
    assert_gives_golden_logits(load(write_checkpoint(tmp_path, golden_fields("gsa"), tensors)), "gsa")


def test_only_a_2024_config_leaves_out_the_output_norm_and_it_is_saved_so(tmp_path):
    fields, tensors, ids = golden_fields("gsa-2024") | {"use_norm": False}, golden_tensors("gsa-2024"), random_ids(1, 9)
    load(write_checkpoint(tmp_path, fields, tensors)).save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved")
    assert not model.config.output_norm
    assert_close(model(ids).logits[0], gsa_logits(model.state_dict(), model.config, ids[0]).float())
    del fields["norm_first"]
    assert_gives_golden_logits(load(write_checkpoint(tmp_path, fields, tensors)), "gsa-2024")


@pytest.mark.parametrize("kind", [*KINDS, "gsa-2024"])
def test_what_is_saved_loads_bit_for_bit(kind, tmp_path):
    model, ids = model_of(kind), random_ids(1, 5)
    logits = model(ids).logits
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded = load(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0)
    assert_close(loaded(ids).logits, logits, atol=1e-6)


@pytest.mark.parametrize("name", ["rwkv6", "gsa"])
def test_tied_embeddings_and_a_classifier_round_trip(name, tmp_path):
    config = type(model_of(name).config)(**{**golden_fields(name), "tie_word_embeddings": True})
    for loader in (attune.AutoModelForSequenceClassification, attune.AutoModelForCausalLM):
        model = loader.from_config(config)
        model.save_pretrained(tmp_path)
        loaded = loader.from_pretrained(tmp_path)
        assert_close(loaded.state_dict(), model.state_dict(), atol=0)
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("rwkv6", "head.weight"),
        ("rwkv6", "rwkv.blocks.0.attention.time_maa_w2"),
        ("rwkv6", "rwkv.blocks.1.attention.time_faaaa"),
        ("gsa", "model.layers.1.mlp.up_proj.weight"),
        ("gsa", "model.layers.0.attn.g_norm.weight"),
        ("gsa-2024", "model.layers.1.mlp.gate_proj.weight"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(name, tensor, tmp_path):
    tensors = golden_tensors(name)
    whole = tensors.pop(tensor)
    with pytest.raises(ValueError, match=f"missing: {tensor}"):
        load(write_checkpoint(tmp_path, golden_fields(name), tensors))
    with pytest.raises(ValueError, match=rf"misshapen: {tensor} is \[{len(whole) - 1}\b"):
        load(write_checkpoint(tmp_path, golden_fields(name), {**tensors, tensor: whole[1:].clone()}))


def test_a_tensor_that_a_layer_would_ignore_is_named_but_whole_layers_may_be_left_off():
    for loader in (attune.AutoModel, attune.AutoModelForCausalLM):
        with pytest.raises(ValueError, match=r"unknown: .*layers\.0\.attn\.g_norm\.weight"):
            loader.from_pretrained(GOLDEN / "gsa", elementwise_affine=False)
    assert len(load(GOLDEN / "gsa", num_hidden_layers=1).model.layers) == 1


@pytest.mark.parametrize(
    ("name", "tensor"), [("gsa", "lm_head.bias"), ("gsa", "model.norm.bias"), ("rwkv6", "head.bias")]
)
def test_a_tensor_that_the_head_or_the_last_norm_would_ignore_is_named(name, tensor, tmp_path):
    with pytest.raises(ValueError, match=f"unknown: {tensor}$"):
        load(write_checkpoint(tmp_path, golden_fields(name), {**golden_tensors(name), tensor: torch.ones(64)}))


def test_a_head_of_another_size_is_replaced_only_on_request(tmp_path):
    loader = attune.AutoModelForSequenceClassification
    loader.from_pretrained(GOLDEN / "gsa", num_labels=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"score.weight is \[2, 64\], not \[5, 64\]"):
        loader.from_pretrained(tmp_path, num_labels=5)
    assert 0 < loader.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True).score.weight.std() < 0.1


def without(tensors, start):
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(start)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {**tensors, "rate": Fraction(1, 2)}, "objects other than tensors"),
        (lambda tensors: {"state_dict": tensors}, "not a flat dictionary of tensors"),
        (lambda tensors: {"emb.weight": tensors["emb.weight"]}, "not an RWKV-6 checkpoint"),
        (lambda tensors: {"blocks.0.att.time_state": torch.zeros(4, 16, 16)}, "only a tuned state"),
        (lambda tensors: {**tensors, "blocks.0.att.time_state": torch.zeros(4, 16, 16)}, r"1\.attention\.time_state"),
        (lambda tensors: {**tensors, "head.bias": torch.ones(96)}, r"unknown: head\.bias"),
        (lambda tensors: without(tensors, "blocks.0."), r"missing blocks\.0\."),
        (lambda tensors: without(tensors, "blocks.1.ffn.value"), r"missing: rwkv\.blocks\.1\.feed_forward\.value"),
        (lambda tensors: {**tensors, "blocks.0.ffn.key.weight": torch.zeros(3, 64)}, r"key\.weight is \[3, 64\]"),
    ],
)
def test_a_bad_pth_file_is_refused_with_the_cause(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(saved_pth(tmp_path, change(pth_tensors())))


def test_an_absent_or_cut_off_pth_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"finch\.pth is not a file"):
        load(tmp_path / "finch.pth")
    path = saved_pth(tmp_path, pth_tensors())
    for size in (5000, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(ValueError, match=r"finch\.pth is damaged"):
            load(path)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("rwkv6", "attention_hidden_size", 32),
        ("rwkv6", "head_size", 48),
        ("rwkv6", "head_size", "16"),
        ("rwkv6", "layer_norm_epsilon", None),
        ("gsa", "attn", {"layers": [1], "num_heads": 2}),
        ("gsa", "attnres_block_size", 2),
        ("gsa", "use_rope", True),
        ("gsa", "use_l2warp", True),
        ("gsa", "expand_v", 2),
        ("gsa", "feature_map", "elu"),
        ("gsa", "hidden_act", "gelu"),
        ("gsa", "num_heads", 3),
        ("gsa", "num_kv_heads", 3),
        ("gsa", "gate_logit_normalizer", 0),
    ],
)
def test_an_unsupported_option_is_named(name, option, value, tmp_path):
    with pytest.raises(ValueError, match=rf"config\.{option}\b"):
        load(write_checkpoint(tmp_path, {**golden_fields(name), option: value}, golden_tensors(name)))


def test_flash_linear_attentions_rwkv6_is_refused_with_that_reason(tmp_path):
    fields = {"model_type": "rwkv6", "hidden_size": 64, "num_heads": 4, "expand_k": 1, "norm_eps": 1e-5}
    with pytest.raises(ValueError, match="flash-linear-attention's own RWKV-6 format"):
        load(write_checkpoint(tmp_path, fields, {"model.embeddings.weight": torch.zeros(96, 64)}))
