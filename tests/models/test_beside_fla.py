"""flash-linear-attention claims the same two model types. A stand-in registers its classes as version 0.6.2 does."""

import importlib
import sys

import pytest
import transformers

from optimum import attune
from optimum.attune.models.registration import register_models
from tests.models.golden import GOLDEN, assert_gives_golden_logits

STAND_IN = """
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

class {name}Config(PreTrainedConfig):
    model_type = "{model_type}"

class {name}ForCausalLM:
    config_class = {name}Config

    @classmethod
    def from_pretrained(cls, path, config, **kwargs):
        return cls()

AutoConfig.register("{model_type}", {name}Config, exist_ok=True)
AutoModelForCausalLM.register({name}Config, {name}ForCausalLM, exist_ok=True)
"""
REGISTRIES = ("CONFIG_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING")


def fla_modules():
    return [name for name in sys.modules if name.split(".")[0] == "fla"]


@pytest.fixture(params=["fla first", "fla last"])
def fla(request, tmp_path, monkeypatch):
    models = tmp_path / "fla" / "models"
    models.mkdir(parents=True)
    (models.parent / "__init__.py").write_text("from .models import gsa, rwkv6")
    (models / "__init__.py").touch()
    for name in ("GSA", "RWKV6"):
        (models / f"{name.lower()}.py").write_text(STAND_IN.format(name=name, model_type=name.lower()))
    monkeypatch.syspath_prepend(tmp_path)
    for name in fla_modules():
        monkeypatch.delitem(sys.modules, name)
    for registry in (getattr(transformers, name) for name in REGISTRIES):
        monkeypatch.setattr(registry, "_extra_content", {})

    if request.param == "fla first":
        importlib.import_module("fla")
    register_models()  # what importing this package does
    yield importlib.import_module("fla")
    for name in fla_modules():
        del sys.modules[name]


def test_each_package_keeps_the_checkpoints_that_it_can_load(fla, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    (tmp_path / "config.json").write_text('{"model_type": "rwkv6", "num_heads": 4}')
    assert type(load(tmp_path)) is fla.rwkv6.RWKV6ForCausalLM
    assert type(load(GOLDEN / "gsa")) is fla.gsa.GSAForCausalLM
    assert type(transformers.AutoConfig.for_model("gsa", num_heads=2)) is fla.gsa.GSAConfig
    for name in ("rwkv6", "gsa-2024"):
        assert_gives_golden_logits(load(GOLDEN / name), name)


def test_this_packages_loaders_and_classifier_still_give_its_own_models(fla):
    assert_gives_golden_logits(attune.AutoModelForCausalLM.from_pretrained(GOLDEN / "gsa"), "gsa")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(GOLDEN / "gsa", num_labels=3)
    assert (type(classifier), classifier.score.out_features) == (attune.GSAForSequenceClassification, 3)
    assert classifier.model.config is classifier.config


def test_this_packages_loaders_give_its_own_models_from_that_librarys_config(fla):
    config = transformers.AutoConfig.from_pretrained(GOLDEN / "gsa")
    assert type(config) is fla.gsa.GSAConfig
    assert_gives_golden_logits(attune.AutoModelForCausalLM.from_pretrained(GOLDEN / "gsa", config=config), "gsa")
    assert type(attune.AutoModelForCausalLM.from_config(config)) is attune.GSAForCausalLM
    with pytest.raises(ValueError, match="flash-linear-attention's own RWKV-6 format"):
        attune.AutoModelForCausalLM.from_config(fla.rwkv6.RWKV6Config(num_heads=4))
