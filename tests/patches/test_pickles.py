"""Whole models saved with `torch.save`: by the first release, and by this one."""

import copy
import gzip
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune import _pickles
from tests.patches.constants.models import build
from tests.patches.rwkv4.tiny import stock_model
from tests.patches.spies import attention_calls
from tests.patches.tiny import batch_for, relative_error, tiny_model

OLD = sorted(Path(__file__).with_name("pickles").glob("*.pt.gz"))
needs_their_classes = pytest.mark.skipif(
    transformers.__version__ < "5.27", reason="the files hold transformers 5.27's objects"
)


def loaded(name):
    path = next(it for it in OLD if it.name.startswith(f"{name}."))
    return torch.load(io.BytesIO(gzip.decompress(path.read_bytes())), weights_only=False)


def names_in(data):
    """Every class and function of ours that a pickle of protocol 2 names."""
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {name for name in names if name.startswith("optimum.")}


@needs_their_classes
@pytest.mark.parametrize("name", [path.name.partition(".")[0] for path in OLD])
def test_a_model_of_the_first_release_loads_runs_and_unpatches(name):
    saved = loaded(name)
    model, ids = saved["model"], saved["ids"]
    for it in (model, copy.deepcopy(model)):
        output = it(ids)[0]
        assert relative_error(output, saved["output"]) < 1e-5
        output.sum().backward()
    attune.patch(model)
    assert relative_error(model(ids)[0], saved["output"]) < 1e-5
    attune.unpatch(model)
    assert relative_error(model(ids)[0], saved["output"]) < 1e-4
    assert all(it.startswith("optimum.attune.models.") for it in names_in(pickle.dumps(model, 2)))


@needs_their_classes
def test_the_options_of_the_first_release_still_hold():
    llama = loaded("llama")["model"].train()
    batch = batch_for(llama, "right")
    with attention_calls() as calls:
        output = llama(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    assert output.logits is None
    assert [(call["backend"], call["cu_seqlens"] is not None) for call in calls] == [("portable", True)]
    applied = {entry.patch for entry in attune.patch(loaded("gemma")["model"]).entries if entry.applied}
    assert applied == {"attention", "constant", "documents"}
    t5 = loaded("t5")
    with attention_calls() as calls:
        t5["model"](t5["ids"])
    assert [call["backend"] for call in calls] == ["reference"]


@pytest.mark.parametrize(
    "make",
    [lambda: tiny_model("llama"), lambda: tiny_model("gemma3", "eager"), lambda: build("norm_factor"), stock_model],
)
@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_a_new_pickle_names_one_function_of_ours(make):
    model = make()
    attune.patch(model, fuse_loss=True, skip_padding=True)
    ids = torch.arange(3, 19).view(2, 8)
    expected = model(ids)[0]
    data = pickle.dumps(model, 2)
    assert names_in(data) == {"optimum.attune._pickles restore"}
    assert torch.equal(pickle.loads(data)(ids)[0], expected)


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    model = tiny_model("llama")
    attune.patch(model)
    with monkeypatch.context() as scope:
        scope.setattr(_pickles, "FORMAT_VERSION", _pickles.FORMAT_VERSION + 1)
        data = pickle.dumps(model)
    with pytest.raises(ValueError, match="later optimum-attune"):
        pickle.loads(data)
