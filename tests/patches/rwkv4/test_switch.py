"""The RWKV-4 patch as an edit of one instance: reversible, reported, and at home among other tools."""

import copy
import functools
import inspect
import pickle
from functools import partial

import accelerate
import pytest
import torch
import transformers
from accelerate import hooks
from torch import nn
from transformers.models.rwkv import modeling_rwkv

from optimum import attune
from optimum.attune import api
from optimum.attune.runtime.stats import SWITCHES
from tests.patches.rwkv4.tiny import (
    LAYERS,
    WIDTH,
    assert_gradients,
    assert_near,
    assert_same_bits,
    logits_and_state,
    oracle,
    padding,
    patched_model,
    random_state,
    stock_model,
    tokens,
    wkv4_calls,
)


def snapshot(model):
    return [(type(module), {name: id(value) for name, value in vars(module).items()}) for module in model.modules()]


@torch.no_grad()
def backends_used(model):
    with wkv4_calls() as calls:
        model(tokens())
    return calls


@torch.no_grad()
def assert_skips_padding(model, weights=None, tolerance=1e-4):
    ids, real = tokens(), padding("holes").bool()
    expected = oracle(weights or stock_model(), ids, real)[0]
    assert_near(model(ids, attention_mask=real).logits[real], expected[real], tolerance)


def own_entries(report):
    """Without those for the fast paths of transformer models."""
    return [entry for entry in report.entries if entry.patch not in ("documents", *SWITCHES)]


def test_the_report():
    model = stock_model()
    report = attune.patch(model)
    layers = [f"rwkv.blocks.{index}.attention" for index in range(LAYERS)]
    assert [(entry.patch, entry.path, entry.applied) for entry in own_entries(report)] == [
        ("rwkv4", path, True) for path in ("", "rwkv", *layers)
    ]
    assert "rwkv.blocks.*.attention (x3): RwkvSelfAttention: runs on the fastest backend" in str(report)
    assert attune.patch(model) == report


def test_unpatch_restores_every_object_and_no_other_model_changes():
    model = stock_model()
    other = type(model)(model.config)
    before, signature = snapshot(model), inspect.signature(model.forward)
    for _ in range(2):
        attune.patch(model)
    assert list(inspect.signature(model.forward).parameters) == list(signature.parameters)
    assert (len(backends_used(model)), backends_used(other)) == (LAYERS, [])
    for _ in range(2):
        attune.unpatch(model)
        assert snapshot(model) == before
    assert torch.equal(model(tokens()).logits, stock_model()(tokens()).logits)


def test_the_loaders_patch(tmp_path):
    stock_model().save_pretrained(tmp_path)
    for loader in (attune.AutoModel, attune.AutoModelForCausalLM):
        assert len(backends_used(loader.from_pretrained(tmp_path))) == LAYERS


def test_a_models_backend_is_its_own_and_outranks_use_backend():
    pinned, free = stock_model(), patched_model()
    report = attune.patch(pinned, backend="reference")
    assert "runs on backend 'reference'" in str(report)
    assert attune.patch(pinned) == report
    with attune.use_backend("portable"):
        assert backends_used(pinned) == ["reference"] * LAYERS
        assert backends_used(free) == ["portable"] * LAYERS
    attune.unpatch(pinned)
    attune.patch(pinned)
    assert backends_used(pinned) == [None] * LAYERS


def replicate(module):
    """What DataParallel does to each module, but for moving its weights."""
    replica = module._replicate_for_data_parallel()
    replica._modules.update({name: replicate(child) for name, child in module._modules.items()})
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.detach().clone())
    return replica


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replicate])
def test_a_copy_is_patched_and_independent(duplicate):
    model = stock_model()
    attune.patch(model, backend="reference")
    twin = duplicate(model)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0, model.parameters())
    assert_skips_padding(twin)
    assert backends_used(twin) == ["reference"] * LAYERS
    attune.unpatch(twin)
    assert (backends_used(twin), len(backends_used(model))) == ([], LAYERS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_stock_has_divided_are_restored(dtype):
    model = stock_model().to(dtype)
    before = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        model(tokens())
    report = attune.patch(model)
    assert "multiplied back" in str(report)
    assert ("float16 had rounded" in str(report)) == (dtype == torch.float16)
    assert attune.patch(model) == report
    # Below 2**-14, float16 has steps of 2**-24, and the last block's weights were divided by 4.
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=2**-23 if dtype == torch.float16 else 0)
    attune.unpatch(model)
    assert_near(model(tokens()).logits, stock_model().to(dtype)(tokens()).logits, 1e-3)


def test_a_model_built_in_inference_mode_is_restored_too():
    with torch.inference_mode():
        model = stock_model()
        model(tokens())
    attune.patch(model)
    assert_same_bits(model.state_dict(), stock_model().state_dict())


@pytest.mark.parametrize("mark", ["SCB", "quant_state"])
@pytest.mark.parametrize("training", [False, True])
def test_divided_weights_that_are_quantised_stay_and_are_accounted_for(mark, training):
    model = stock_model()
    backends_used(model)
    divided = copy.deepcopy(model.state_dict())
    setattr(model.rwkv.blocks[-1].attention.output.weight, mark, None)  # how bitsandbytes' weights are recognised
    assert "load the model again before you save it" in str(attune.patch(model))
    assert_skips_padding(model.train(training))
    assert_same_bits(model.state_dict(), divided)


def test_a_patch_that_fails_leaves_the_model_as_it_was(monkeypatch):
    model = stock_model()
    backends_used(model)
    before, weights = snapshot(model), copy.deepcopy(model.state_dict())
    monkeypatch.setattr(api, "PATCHES", (*api.PATCHES, lambda patcher: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        attune.patch(model)
    assert snapshot(model) == before
    assert_same_bits(model.state_dict(), weights)


def test_hooks_see_and_change_what_they_do_on_stock():
    def run(model):
        seen = []
        for name, module in model.named_modules():
            if not name.endswith("time_shift"):
                module.register_forward_hook(lambda module, inputs, output, name=name: seen.append(name))
        for module in (model.rwkv.blocks[0], model.rwkv.blocks[1].attention, model.rwkv.blocks[1].feed_forward):
            module.register_forward_hook(lambda module, inputs, output: (output[0].flip(2), *output[1:]))
        return model(tokens()).logits, sorted(seen)

    (actual, ours), (expected, theirs) = run(patched_model()), run(stock_model())
    assert ours == theirs
    assert_near(actual, expected)


@pytest.mark.parametrize("with_state", [False, True])
@torch.no_grad()
def test_a_block_can_be_called_by_itself(with_state):
    hidden = torch.randn(3, 5, WIDTH)
    actual, expected = (
        build().rwkv.blocks[1](hidden, random_state() if with_state else None, output_attentions=True)
        for build in (patched_model, stock_model)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights(patch_first):
    model = (patched_model if patch_first else stock_model)()
    for module in (model, *model.rwkv.blocks):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert all(entry.applied for entry in own_entries(attune.patch(model)))
    assert_skips_padding(model)
    attune.unpatch(model)
    assert backends_used(model.train()) == []
    assert_near(model(tokens()).logits, oracle(stock_model(), tokens())[0])


def test_accelerates_mixed_precision_wraps_and_unwraps():
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(patched_model())
    assert all(entry.applied for entry in own_entries(attune.patch(model)))
    assert_skips_padding(model, tolerance=0.1)
    assert_skips_padding(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def test_unpatch_reaches_under_a_later_wrapper():
    model = patched_model()
    model.forward, model.rwkv.forward = wrapped(model.forward), wrapped(model.rwkv.forward)
    attune.unpatch(model)
    assert torch.equal(*(each(tokens(), padding("left")).logits for each in (model, stock_model())))


@pytest.mark.parametrize("patch_first", [False, True])
def test_torch_compile(patch_first, device):
    torch.compiler.reset()
    model, ids, mask = stock_model(device), tokens(device), padding("holes", device)
    if patch_first:
        attune.patch(model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    attune.patch(compiled)
    # One of the two runs carries a state in eval mode, and the other trains without one.
    state = random_state(device, requires_grad=True) if patch_first else None
    run = partial(logits_and_state, compiled.train(not patch_first), ids, attention_mask=mask, state=state)
    assert_gradients(model, run, ids, mask, state, final_state=patch_first)


def subclassed(module, **methods):
    module.__class__ = type("Custom", (type(module),), methods)


def overriding(module, name):
    subclassed(module, **{name: wrapped(getattr(type(module), name))})


CHANGES = {
    "Custom.forward is not transformers' own": lambda base: overriding(base, "forward"),
    "Custom.extract_key_value is not": lambda base: overriding(base.blocks[1].attention, "extract_key_value"),
    "Custom.forward is not": lambda base: overriding(base.blocks[2], "forward"),
    "RwkvModel.forward was replaced or wrapped": lambda base: setattr(base, "forward", wrapped(base.forward)),
    "time_shift is not a shift by one": lambda base: setattr(base.blocks[0].feed_forward, "time_shift", nn.Identity()),
    "Identity stands in place of RwkvBlock": lambda base: base.blocks.append(nn.Identity()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_model_with_code_of_its_own_stays_stock(reason):
    model = stock_model()
    CHANGES[reason](model.rwkv)
    before = snapshot(model)
    entries = own_entries(attune.patch(model))
    assert len(entries) == 1 + LAYERS
    assert all(not entry.applied and reason in entry.detail for entry in entries)
    assert snapshot(model) == before


def test_a_subclass_that_changes_no_method_is_patched():
    model = stock_model()
    for module in (model, model.rwkv, model.rwkv.blocks[0], model.rwkv.blocks[0].attention):
        subclassed(module)
    assert all(entry.applied for entry in own_entries(attune.patch(model)))
    assert_skips_padding(model)


def test_a_head_with_its_own_forward_keeps_it():
    class Reward(transformers.RwkvForCausalLM):
        def forward(self, input_ids, attention_mask=None):
            return modeling_rwkv.RwkvCausalLMOutput(logits=self.head(self.rwkv(input_ids, attention_mask)[0]))

    model = stock_model()
    model.__class__ = Reward
    head, *others = own_entries(attune.patch(model))
    assert not head.applied
    assert "Reward.forward is not transformers' own" in head.detail
    assert all(entry.applied for entry in others)
    assert_skips_padding(model)


def test_a_look_alike_is_reported():
    class RwkvSelfAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.time_decay, self.time_first = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

    (entry,) = own_entries(attune.patch(nn.Sequential(RwkvSelfAttention())))
    assert (entry.patch, entry.path, entry.applied) == ("rwkv4", "0", False)
    assert "not part of transformers' own RwkvModel" in entry.detail
