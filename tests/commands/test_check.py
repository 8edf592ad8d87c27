import json
import shutil

import pytest
import torch
import transformers

from tests.patches.tiny import tiny_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    tiny_model("gemma", num_hidden_layers=1).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "[red]gemma")


@pytest.fixture(autouse=True)
def _unchanged_logging():
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)


def test_a_finding_is_explained_and_exits_with_1(cli, folder):
    outcome = cli("check", folder)
    assert outcome.code == 1
    assert "[red]gemma: GemmaForCausalLM, stock" in outcome.out
    assert "ddp-buffer: embed_scale in model.embed_tokens" in outcome.out
    assert outcome.out.endswith("1 finding; attune.patch repairs 1.\n")


def test_the_patched_model_exits_with_0(cli, folder):
    outcome = cli("check", folder, "--patched")
    assert outcome.code == 0
    assert outcome.out.endswith("No findings.\n")


@pytest.mark.parametrize("is_random", [True, False])
def test_json_of_a_config_as_people_save_it(cli, folder, is_random):
    (folder / ("model.safetensors" if is_random else "generation_config.json")).unlink()
    config = folder / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    outcome = cli("check", folder, "--json", *["--random-weights"] * is_random)
    result = json.loads(outcome.out)
    assert outcome.code == 1
    assert (result["format"], result["version"], result["random_weights"]) == ("attune-check", 1, is_random)
    assert "two forwards under DDP" in result["probes"]
    assert [(it["subject"], it["patch_repairs"]) for it in result["findings"]] == [("embed_scale", True)]


def test_nothing_is_unpickled(cli, folder):
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    assert "never unpickles" in cli("check", folder).error


def test_a_models_own_code_is_not_run(cli, folder):
    (folder / "mine.py").write_text("raise SystemExit('it ran')")
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    assert "needs code of its own" in cli("check", folder).error


def test_a_wrong_path_or_a_damaged_file_is_refused(cli, folder):
    assert "there is no folder" in cli("check", folder / "absent").error
    assert "is a file" in cli("check", folder / "config.json").error
    (folder / "model.safetensors").write_bytes(b"cut")
    assert "cannot load the weights" in cli("check", folder).error
    (folder / "config.json").write_text("{")
    assert "cannot read the configuration" in cli("check", folder).error


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"hidden_act": "SILU"}, 'hidden_act is "SILU", which is not an activation of transformers; write "silu"'),
        ({"hidden_act": "sillu"}, 'hidden_act is "sillu" in config.json, a name that transformers does not know'),
        ({"vocab_size": "128"}, 'vocab_size is "128", which is text; write the number without quotes'),
        ({"rope_parameters": {"rope_theta": "1e4"}}, 'rope_parameters.rope_theta is "1e4", which is text'),
        ({"tie_word_embeddings": "false"}, "write true or false, without quotes"),
        ({"hidden_size": "wide"}, "'hidden_size' expected int"),
        ({"hidden_size": 64}, "contradicts its weights (hidden_size is 64 where they need 32)"),
        ({"vocab_size": 32}, "contradicts its weights (vocab_size is 32 where they need 96)"),
        ({"num_hidden_layers": 1}, "contradicts its weights (num_hidden_layers is 1): they have 2 layers"),
    ],
)
def test_an_edited_config_is_refused_with_the_field(cli, tmp_path, fields, words):
    tiny_model("llama").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **fields}))
    assert words in cli("check", tmp_path).error
