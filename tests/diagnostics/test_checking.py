"""`check` leaves everything as it was, sees through wrappers, and refuses what it cannot check."""

import copy
import random

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from tests.diagnostics import faulty
from tests.patches.tiny import batch_for, tiny_model


def state_of(model, device):
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "objects": [id(it) for it in tensors],
        "values": [(it.tolist(), it._version, it.requires_grad) for it in tensors],
        "gradients": [None if it.grad is None else (id(it.grad), it.grad.tolist()) for it in tensors],
        "modules": [(it.training, sorted(vars(it)), type(it._buffers)) for it in model.modules()],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "device random": torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None,
    }


class Breaks(nn.Module):
    def forward(self, x):
        random.random(), np.random.rand()
        raise KeyError("no such expert")


def test_the_model_its_inputs_and_a_pending_graph_stay_as_they_were(device):
    layers = faulty.Rescaling(), nn.BatchNorm1d(4), nn.Dropout(), faulty.Scaled(), nn.Linear(4, 4).requires_grad_(False)
    model, x = faulty.Stack(*layers).to(device), torch.randn(6, 4, device=device, requires_grad=True)
    model.layers[2].eval()
    model(x).square().sum().backward()
    pending, gradient, before = model(x).square().sum(), x.grad.clone(), state_of(model, device)

    assert {finding.kind for finding in attune.check(model, {"x": x})} == {"weight-changed", "ddp-buffer"}
    assert state_of(model, device) == before
    assert torch.equal(x.grad, gradient)
    pending.backward()
    torch.testing.assert_close(x.grad, 2 * gradient)


def test_they_also_stay_when_the_forward_pass_fails(device):
    model = faulty.Stack(faulty.Rescaling(), nn.BatchNorm1d(4), nn.Dropout(), Breaks()).to(device)
    inputs = {"x": torch.randn(6, 4, device=device)}
    before = state_of(model, device)
    with pytest.raises(ValueError, match="raises KeyError: 'no such expert', on these inputs"):
        attune.check(model, inputs)
    assert state_of(model, device) == before


def test_stock_rwkv4_is_neither_rescaled_nor_left_patched():
    model = tiny_model("rwkv", attention_hidden_size=32, rescale_every=1).train()
    inputs, twin = batch_for(model, None), copy.deepcopy(model)
    before = state_of(model, model.device)
    assert attune.check(model, inputs)
    assert state_of(model, model.device) == before
    assert torch.equal(model.eval()(**inputs).logits, twin.eval()(**inputs).logits)


def test_hooks_on_the_parameters_stay_silent():
    model, fired = faulty.Scaled(), []
    model.weight.register_post_accumulate_grad_hook(fired.append)
    assert attune.check(model, {"x": torch.randn(6, 4)})
    assert not fired


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_is_checked_with_gradients_off(context):
    model, inputs = faulty.Residual().requires_grad_(False), {"x": torch.randn(6, 4)}
    with context():
        assert [finding.kind for finding in attune.check(model, inputs)] == ["in-place"]


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_wrapper_is_seen_through(wrap, device):
    (finding,) = attune.check(wrap(faulty.Scaled().to(device)), {"x": torch.randn(6, 4, device=device)})
    assert (finding.module_class, finding.subject) == ("Scaled", "norm_factor")


def test_inputs_are_made_up_inside_an_adapter_with_checkpointing():
    model = tiny_model("gemma")
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"]))
    assert [(it.subject, it.patch_repairs) for it in attune.check(model)] == [("embed_scale", True)]


@pytest.mark.parametrize(
    ("model", "inputs", "error", "message"),
    [
        ("gpt2", None, TypeError, "load it first"),
        (faulty.Scaled(), None, ValueError, r"keyword arguments \(x\)"),
        (faulty.Scaled(), torch.ones(4), TypeError, "inputs must be a dict"),
        (faulty.Scaled(), {"y": torch.ones(4)}, ValueError, "unexpected keyword argument 'y'"),
        (nn.LazyLinear(4), {"input": torch.ones(4)}, ValueError, "not initialised yet"),
        (nn.Linear(4, 4, device="meta"), {"input": torch.ones(4)}, ValueError, "on the meta device"),
        (nn.Identity(), {"input": torch.ones(4)}, ValueError, "nothing that the model returns takes a gradient"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_the_cause(model, inputs, error, message):
    with pytest.raises(error, match=message):
        attune.check(model, inputs)


def test_whisper_is_checked_on_a_second_of_sound_and_left_as_it_was():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = transformers.WhisperModel(transformers.WhisperConfig(**sizes, **heads))
    frames = set()
    model.encoder.conv1.register_forward_pre_hook(lambda module, inputs: frames.add(inputs[0].shape[-1]))
    assert attune.check(model) == []
    assert frames == {100}
    assert model.encoder(torch.zeros(1, 80, 3000)).last_hidden_state.shape == (1, 1500, 8)
