import pytest
import transformers

from optimum import attune
from tests.patches.tiny import assert_matches, batch_for, tiny_config, tiny_model


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("AutoModel", "bert"),
        ("AutoModelForCausalLM", "llama"),
        ("AutoModelForMaskedLM", "bert"),
        ("AutoModelForSeq2SeqLM", "t5"),
        ("AutoModelForSequenceClassification", "llama"),
        ("AutoModelForSpeechSeq2Seq", "whisper"),
    ],
)
def test_a_loader_returns_the_stock_class_patched(name, model_type, tmp_path):
    config = tiny_config(model_type)
    stock = getattr(transformers, name).from_config(config)
    stock.save_pretrained(tmp_path)
    loader = getattr(attune, name)
    for model in (loader.from_config(config), loader.from_pretrained(tmp_path)):
        assert type(model) is type(stock)
        assert model.config._attn_implementation == "attune"
    assert stock.config._attn_implementation == "sdpa"


def test_the_usual_keywords_reach_transformers(tmp_path):
    stock = tiny_model("llama")
    stock.save_pretrained(tmp_path)
    model, info = attune.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True, use_cache=False)
    assert not info["missing_keys"]
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "attune")
    assert_matches(model, stock, batch_for(stock))


def test_naming_attune_to_a_loader_leaves_the_decision_to_patch():
    model = attune.AutoModelForCausalLM.from_config(tiny_config("bloom"), attn_implementation="attune")
    assert model.config._attn_implementation == "eager"


def test_an_unknown_model_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "no-such-type"}')
    with pytest.raises(ValueError, match="no-such-type"):
        attune.AutoModel.from_pretrained(tmp_path)
    with pytest.raises(OSError, match="missing"):
        attune.AutoModel.from_pretrained(tmp_path / "missing", local_files_only=True)
    with pytest.raises(TypeError, match="config must be a transformers config, got str"):
        attune.AutoModel.from_config("bert")
