"""A part of the sweep with each kind of model in it, and planted faults that it must find."""

import os

import pytest
import torch

from optimum import attune
from optimum.attune import api
from optimum.attune.backends.triton import TritonBackend
from optimum.attune.patches.attention import forward as attention
from tests.sweep import models
from tests.sweep.examination import FAILED, NOT_RUN, PAIR_LOSS, PASSED, examine

# Type: what `patch` applies.
REPRESENTATIVES = {
    "llama": "attention constant layers padding",
    "gemma2": "attention constant layers padding",  # a scalar constant, a window, a soft cap
    "bert": "attention constant layers padding",  # index tables
    "t5": "attention layers padding",  # cross-attention, a learned bias
    "gpt_oss": "attention constant experts layers padding",  # sinks, experts
    "deepseek_v32": "attention constant experts layers padding",  # sparse indices
    "falcon_h1": "attention constant layers padding",  # attention beside a state space
    "apertus": "attention constant layers padding",  # constants of an activation
    "gpt_neo": "constant layers padding",  # a mask table
    "git": "constant layers",  # only its image encoder uses the interface
    "bloom": "layers padding",  # needs its additive mask
    "rwkv": "rwkv4",
    "xlstm": "xlstm",
}


@pytest.mark.parametrize(("model_type", "patches"), REPRESENTATIVES.items())
def test_patched_equals_stock(model_type, patches):
    row = examine(model_type)
    assert row["status"] == PASSED, row["reason"]
    assert [name for name in row["patches"] if name not in ("decoding", "documents")] == patches.split()
    assert ("planted" in row["errors"]) == ("attention" in patches)
    if model_type not in ("bert", "rwkv", "git"):
        assert "generation" in row["errors"]


@pytest.mark.parametrize("model_type", ["mistral_large4_text", "blt"])
def test_learned_frequencies_and_pooled_padding(model_type):
    if model_type not in models.TYPES:
        pytest.skip("not in this transformers")
    row = examine(model_type)
    assert row["status"] == PASSED, row["reason"]
    assert not row["skipped"].keys() & {PAIR_LOSS, "eager"}


def assert_found(model_type, reason):
    row = examine(model_type)
    assert row["status"] == FAILED
    assert reason in row["reason"]


@pytest.mark.parametrize(
    ("dropped", "reason"),
    [
        ({"key_mask": None}, "outputs in train mode with left padding"),
        ({"causal": False}, "outputs in train mode with no padding"),
        ({"window": None}, "outputs in train mode with no padding"),
    ],
)
def test_a_wrong_mask_is_found(monkeypatch, dropped, reason):
    monkeypatch.setattr(attention, "_step", lambda *args: None)
    monkeypatch.setattr(attention, "attention", lambda *qkv, **rest: attune.ops.attention(*qkv, **rest | dropped))
    assert_found("starcoder2" if "key_mask" in dropped else "mistral", reason)


def after_each_patch(monkeypatch, spoil):
    monkeypatch.setattr(api, "PATCHES", (*api.PATCHES, lambda patcher: spoil(patcher.root)))


def test_one_gradient_that_is_off_by_a_thousandth_is_found(monkeypatch):
    def spoil(model):
        model.transformer.ln_f.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 1.001,))

    after_each_patch(monkeypatch, spoil)
    assert_found("bloom", "gradients in train mode")


def test_a_fault_in_decoding_alone_is_found(monkeypatch):
    def spoil(model):
        model.lm_head.register_forward_hook(lambda module, inputs, out: out * 1.001 if out.shape[1] == 1 else out)

    after_each_patch(monkeypatch, spoil)
    assert_found("bloom", "generation: its result")


def test_a_constant_left_in_the_broadcast_is_found(monkeypatch):
    monkeypatch.setattr(api, "PATCHES", [it for it in api.PATCHES if it is not api.spare_constants])
    assert_found("gpt_neo", "the pair loss fails, because of the broadcast")


def test_a_wrong_fused_kernel_is_found(monkeypatch):
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs Triton's interpreter")
    fused = TritonBackend.rms_norm
    monkeypatch.setattr(TritonBackend, "rms_norm", lambda *args, eps, **rest: fused(*args, eps=eps + 0.01, **rest))
    assert_found("mistral", "fused kernels")


def test_what_unpatch_leaves_behind_is_found(monkeypatch):
    after_each_patch(monkeypatch, lambda model: setattr(model.transformer.ln_f, "left_behind", True))
    assert_found("bloom", "unpatch does not restore transformer.ln_f")


def test_a_model_that_hides_a_wrong_mask_does_not_pass(monkeypatch):
    def build(model_type):
        model = models.build(model_type)
        for layer in model.model.layers:
            torch.nn.init.normal_(layer.self_attn.o_proj.weight, std=1e-7)
        return model

    monkeypatch.setattr("tests.sweep.examination.build", build)
    assert_found("arcee", "the comparison is blind")


def test_a_model_that_stays_large_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(models, "tiny_config", lambda name: models.transformers.CONFIG_MAPPING[name](vocab_size=10**9))
    row = examine("gpt2")
    assert row["status"] == NOT_RUN
    assert "the limit is 20,000,000" in row["reason"]


def test_a_reason_does_not_say_where_the_libraries_are_installed(monkeypatch):
    def build(model_type):
        raise ValueError("not in '/home/me/.venv/lib/python3.11/site-packages/transformers/a.py'")

    monkeypatch.setattr("tests.sweep.examination.build", build)
    assert examine("gpt2")["reason"] == "ValueError: not in 'transformers/a.py'"
