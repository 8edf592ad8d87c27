"""In inference a plain activation overwrites its projection's result, unless other code may hold that."""

import copy

import pytest
import torch
from torch import nn
from torch.overrides import BaseTorchFunctionMode

from optimum import attune
from optimum.attune.patches.layers import activation, linear
from optimum.attune.patches.layers.builder import Builder
from optimum.attune.patches.layers.parts import Fusing
from tests.patches.spies import HostReads
from tests.patches.tiny import batch_for, relative_error, tiny_model

pytest.importorskip("triton")
NAMES = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu", "silu": "silu"}


@pytest.fixture
def overwritten(monkeypatch):
    """The activations that ran in place."""
    found = []
    for name, function in activation._IN_PLACE.items():

        def spy(x, name=name, function=function):
            out = function(x)
            found.extend([name] * (out.data_ptr() == x.data_ptr()))
            return out

        monkeypatch.setitem(activation._IN_PLACE, name, spy)
    return found


def encoders(device, hidden_act="gelu"):
    stock = tiny_model("bert", "eager", hidden_act=hidden_act).base_model.to(device).eval()
    fused = copy.deepcopy(stock)
    attune.patch(fused, "triton", graph_layers=False)
    return stock, fused, batch_for(stock, None)["input_ids"][:1, :4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hidden_act", NAMES)
def test_inference_overwrites_and_matches_stock(hidden_act, mode, device, overwritten):
    stock, fused, ids = encoders(device, hidden_act)
    with mode():
        assert relative_error(fused(ids)[0], stock(ids)[0]) < 1e-5
    assert overwritten == [NAMES[hidden_act]] * 2


@torch.no_grad()
def test_an_activation_that_torch_has_not_in_place_matches_stock(device):
    stock, fused, ids = encoders(device, "relu2")
    assert relative_error(fused(ids)[0], stock(ids)[0]) < 1e-5


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("obstacle", [None, "gradients", "no backend", "a subclass"])
def test_only_plain_fused_inference_overwrites(obstacle, overwritten):
    builder, projection, x = Builder([torch.Tensor]), nn.Linear(8, 8), torch.ones(2, 8)
    program = builder.finish(activation.emit_activation(builder, nn.ReLU(), linear.emit_linear(builder, projection, 1)))
    fusing = None if obstacle == "no backend" else Fusing(None)
    with torch.set_grad_enabled(obstacle == "gradients"):
        program.run(projection, fusing, [x.as_subclass(Subclass) if obstacle == "a subclass" else x])
    assert overwritten == ([] if obstacle else ["relu"])


def test_a_result_that_a_hook_keeps_stays_whole(device, overwritten):
    *models, ids = encoders(device)
    kept = []
    for model in models:
        model.encoder.layer[0].intermediate.dense.register_forward_hook(lambda module, x, out: kept.append(out))
        with torch.no_grad():
            model(ids)
    assert relative_error(*kept) < 1e-5
    assert overwritten == ["gelu"]  # in the other layer


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, HostReads])
def test_nothing_is_overwritten_that_a_torch_mode_saw(mode, device, overwritten):
    _, fused, ids = encoders(device)
    with torch.no_grad(), mode():
        fused(ids)
    assert not overwritten


@pytest.mark.parametrize("use", ["returned", "read again", "the caller's", "a view of the caller's"])
@torch.no_grad()
def test_a_value_with_another_reader_stays_whole(use):
    builder, projection, x = Builder([torch.Tensor]), nn.Linear(8, 8), torch.linspace(-1, 1, 16).view(2, 8)
    is_callers = "caller" in use
    value = 1 if is_callers else linear.emit_linear(builder, projection, 1)
    if "view" in use:
        value = builder.emit(lambda fusing, it: it[:], [value], ("rows", ()))
    results = (activation.emit_activation(builder, nn.ReLU(), value),)
    if not is_callers:
        results += (value if use == "returned" else builder.emit(lambda fusing, it: it, [value]),)
    expected = x.clone() if is_callers else projection(x)
    activated, *others = builder.finish(results).run(projection, Fusing(None), [x])
    assert torch.equal(activated, expected.relu())
    assert torch.equal(others[0] if others else x, expected)
