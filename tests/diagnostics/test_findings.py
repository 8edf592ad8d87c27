"""What `check` says. A fault that it names is also provoked here without it."""

import json
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from optimum import attune
from tests.diagnostics import faulty
from tests.patches.tiny import tiny_model
from tests.sweep import models
from tests.sweep.caches import fails_across_segments

IN_PLACE = "modified by an inplace operation"


@pytest.fixture
def inputs(device):
    return {"x": torch.randn(6, 4, device=device)}


@pytest.mark.parametrize(("layer", "buffer"), [(faulty.Scaled, "norm_factor"), (faulty.Masked, "visible")])
def test_a_constant_buffer(layer, buffer, inputs, device):
    model = faulty.Stack(nn.Linear(4, 4), layer(), layer()).to(device)
    first = model(**inputs)
    for held in model.buffers():  # as DDP's broadcast does up to torch 2.11
        held.copy_(held.clone())
    with pytest.raises(RuntimeError, match=IN_PLACE):
        (first + model(**inputs)).sum().backward()

    (finding,) = attune.check(model, inputs)
    assert (finding.kind, finding.subject, finding.patch_repairs) == ("ddp-buffer", buffer, True)
    assert (finding.path, finding.module_class, finding.also_in) == ("layers.1", layer.__name__, ("layers.2",))
    assert finding.file == faulty.__file__
    assert f"self.{buffer}" in finding.code
    assert finding.probes == ("two forwards under DDP",)
    assert json.loads(json.dumps(finding.to_dict()))["line"] == finding.line
    for part in (f"faulty.py:{finding.line}", finding.code, "DistributedDataParallel", "attune.patch"):
        assert part in str(finding)
    attune.patch(model)
    assert attune.check(model, inputs) == []


def test_stock_gemma(device):
    model = tiny_model("gemma").to(device)
    (finding,) = attune.check(model)
    assert (finding.kind, finding.path, finding.subject) == ("ddp-buffer", "model.embed_tokens", "embed_scale")
    assert finding.patch_repairs
    attune.patch(model)
    assert attune.check(model) == []


def test_stock_rwkv4(device):
    model = tiny_model("rwkv", attention_hidden_size=32, rescale_every=1).to(device)
    findings = {finding.kind: finding for finding in attune.check(model)}
    assert findings.keys() == {"in-place", "weight-changed"}
    assert findings["in-place"].subject == "state"
    assert {"train, cache on", "carried state"} <= set(findings["in-place"].probes)
    assert "div_" in findings["weight-changed"].code
    assert all(it.patch_repairs and it.file.endswith("modeling_rwkv.py") for it in findings.values())
    attune.patch(model)
    assert attune.check(model) == []


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_sound_model_has_no_findings(model_type, device):
    model = tiny_model(model_type).to(device)
    assert attune.check(model) == []
    attune.patch(model)
    assert attune.check(model) == []


def test_an_overflowing_gate(inputs, device):
    model = faulty.Stack(faulty.OverflowingGate()).to(device)
    output = model(**inputs)
    output.sum().backward()
    assert output.isfinite().all()
    assert model.layers[0].weight.grad.isnan().all()

    (finding,) = attune.check(model, inputs)
    assert (finding.kind, finding.path, finding.subject) == ("non-finite", "layers.0", "exp")
    assert finding.code == "decay = (total - total.T).exp()"
    assert "reaches the gradients" in finding.cause
    assert "before exp" in finding.remedy
    assert not finding.patch_repairs


def test_a_write_into_an_activation(inputs, device):
    model = faulty.Stack(faulty.Residual()).to(device)
    with pytest.raises(RuntimeError, match=IN_PLACE):
        model(**inputs).sum().backward()
    (finding,) = attune.check(model, inputs)
    assert (finding.kind, finding.code, finding.patch_repairs) == ("in-place", "hidden += x", False)
    assert f"faulty.py:{finding.line - 1} had saved" in finding.cause


def test_the_carried_state_of_a_plain_module(inputs, device):
    (finding,) = attune.check(faulty.Recurrent().to(device), inputs)
    assert (finding.subject, finding.code, finding.probes) == ("state", "state.copy_(x)", ("carried state",))


def test_a_weight_that_the_forward_pass_changes(inputs, device):
    (finding,) = attune.check(faulty.Rescaling().to(device), inputs)
    assert (finding.kind, finding.subject, finding.probes) == ("weight-changed", "weight", ("eval",))
    assert finding.code == "self.weight.div_(2)"


def test_batch_statistics_are_named_and_not_repaired(inputs, device):
    (finding,) = attune.check(faulty.Stack(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device), inputs)
    assert (finding.kind, finding.patch_repairs) == ("ddp-buffer", False)
    assert "SyncBatchNorm" in finding.remedy


def test_a_decay_given_as_a_factor(inputs, device):
    (finding,) = attune.check(faulty.Decaying(torch.sigmoid).to(device), inputs)
    assert (finding.kind, finding.subject) == ("decay", "ops.wkv6")
    assert "looks like the factor itself" in finding.cause
    assert attune.check(faulty.Decaying(nn.functional.logsigmoid).to(device), inputs) == []


# One for each kind of recurrent cache. `make sweep` holds every type to the same.
@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "qwen3_next", "lfm2"])
def test_a_cache_is_named_if_backward_fails_through_it(model_type):
    if model_type == "qwen3_next" and find_spec("fla"):
        pytest.skip("stock then calls flash-linear-attention's GPU kernels, on CPU tensors too")
    model = models.build(model_type)
    findings = attune.check(model)
    assert bool(findings) == fails_across_segments(model)
    for finding in findings:
        assert (finding.kind, finding.probes) == ("in-place", ("carried state",))
        assert finding.patch_repairs == (model_type == "qwen3_next")
        assert "copy_" in finding.code


def test_a_name_cannot_steer_the_terminal(inputs, device):
    model = faulty.Stack()
    model.layers.add_module("\x1b[2J", faulty.Residual())
    (finding,) = attune.check(model.to(device), inputs)
    assert "\x1b" not in str(finding)
