"""The report says what is installed, `stats` what ran, and a switch that does nothing is warned of once."""

import copy
import json
import warnings

import pytest
from torch import nn

from optimum import attune
from tests.patches.padding.cases import labelled, pair
from tests.patches.tiny import batch_for, tiny_model


def test_calls_are_counted_by_path_and_reason(device):
    _, model = pair("llama", device)
    attune.patch(model, "reference", fuse_loss=True)
    for padding in ("right", "right", "ones"):
        model(**labelled(model, padding))
    model(**batch_for(model, "right"))
    stats = attune.stats(model)
    paths = json.loads(json.dumps(stats.to_dict()))["paths"]
    assert paths["padding"] == {"taken": 3, "not_taken": {"the batch has no padding": 1}}
    assert paths["loss"] == {"taken": 3, "not_taken": {"the call has no labels": 1}}
    assert (paths["attention"]["taken"], paths["layers"]["taken"], paths["decoding"]["taken"]) == (8, 12, 0)
    assert "padding    taken 3 of 4 times" in str(stats)
    attune.patch(model)
    assert attune.stats(model) == stats
    assert attune.stats(copy.deepcopy(model)).paths["padding"].taken == 0


def test_models_in_one_module_count_apart():
    models = nn.ModuleList([tiny_model("llama"), tiny_model("llama")])
    attune.patch(models)
    models[0](**batch_for(models[0]))
    assert [attune.stats(it).paths["attention"].taken for it in (models, *models)] == [2, 2, 0]
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        attune.stats("gpt2")


@pytest.mark.parametrize(
    "make", [*(lambda it=it: tiny_model(it) for it in ("llama", "bert", "t5", "bloom", "gemma3")), nn.ReLU]
)
def test_the_report_has_a_line_for_each_fast_path_and_none_for_a_buffer_that_stays(make):
    entries = attune.patch(make()).entries
    assert {entry.patch for entry in entries} >= {"attention", "padding", "layers", "loss", "decoding"}
    assert all(entry.applied for entry in entries if entry.patch == "constant")


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(it.message) for it in caught if "has no effect" in str(it.message)]


@pytest.mark.parametrize(
    ("family", "switch"),
    [("mamba", "skip_padding"), ("openai-gpt", "fuse_layers"), ("mobilebert", "fuse_loss"), ("bert", "graph_decoding")],
)
def test_a_switch_that_cannot_work_warns_at_once(family, switch):
    model = tiny_model(family).train()
    (message,) = warnings_of(lambda: attune.patch(model, **{switch: True}))
    assert message.startswith(f"{switch}=True")
    assert not warnings_of(lambda: [attune.patch(model), *(model(**batch_for(model)) for _ in range(5))])


def test_a_multimodal_model_skips_padding_or_says_that_it_does_not():
    model = tiny_model("gemma3")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (entry,) = (it for it in attune.patch(model, skip_padding=True).entries if it.patch == "padding")
    model(**batch_for(model, "right"))
    assert entry.applied == bool(attune.stats(model).paths["padding"].taken)


@pytest.mark.parametrize("switch", ["skip_padding", "fuse_loss", "fuse_layers"])
def test_a_switch_that_calls_pass_by_warns_once(switch):
    model = tiny_model("llama").train()
    attune.patch(model, **{switch: True})
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    (message,) = warnings_of(lambda: [model.model(**batch_for(model)) for _ in range(10)])
    assert message.startswith(f"{switch}=True")


def test_a_switch_that_has_worked_does_not_warn():
    _, model = pair("llama", "cpu")
    model(**batch_for(model))
    assert not warnings_of(lambda: [model(**batch_for(model), output_attentions=True) for _ in range(10)])
