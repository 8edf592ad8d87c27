"""Models with fused layer parts against stock."""

import collections
import copy
import functools
import pickle
import threading
from contextlib import ExitStack

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

from optimum import attune
from optimum.attune.benchmarking import count_budget
from optimum.attune.ops._rms_norm import rms_norm
from optimum.attune.patches.layers import activation, attention, fuse_layers, norm, program
from optimum.attune.patches.patcher import Patcher
from optimum.attune.patches.state import Options
from tests.patches.tiny import assert_matches, batch_for, gradients, loss_of, real_outputs, relative_error, tiny_model

# For each family, the norms of one layer.
FAMILIES = {"llama": 2, "mistral": 2, "qwen2": 2, "qwen3": 4, "gemma": 2, "gemma2": 4, "gemma3_text": 6, "phi3": 2}
FIELDS = {"phi3": {"partial_rotary_factor": 0.5}, "smollm3": {"no_rope_layers": [1, 0]}}


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    return "triton"


@pytest.fixture
def calls(monkeypatch):
    """How often each fused operation has run, with every layer run part by part."""
    counts = collections.Counter()
    monkeypatch.setattr(program, "chain_backend", lambda *arguments: None)

    def counted(operation, *args, **kwargs):
        counts.update([operation.__name__] * ("ThreadPool" not in threading.current_thread().name))  # not in trials
        return operation(*args, **kwargs)

    for module, name in ((norm, "rms_norm"), (activation, "glu"), (attention, "rotary")):
        monkeypatch.setattr(module, name, functools.partial(counted, getattr(module, name)))
    return counts


def fuse(model, backend):
    return attune.patch(model, backend, skip_padding=False)


def pair(family, device, backend, alone=False, **fields):
    """`alone` leaves the attention as it is, and so the rotary embedding too."""
    stock = tiny_model(family, "eager", **FIELDS.get(family, {}), **fields).to(device)
    fused = copy.deepcopy(stock)
    Patcher(fused, Options(backend)).apply([fuse_layers]) if alone else fuse(fused, backend)
    return stock, fused


def short_batch(model):
    """The interpreter's time goes with the number of tokens."""
    return {"input_ids": batch_for(model, None)["input_ids"][:1, :3]}


def details(report):
    return {entry.path: (entry.applied, entry.detail) for entry in report.entries if entry.patch == "layers"}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_stock_in_the_loss_and_every_gradient(family, device, kernels, calls):
    stock, fused = pair(family, device, kernels)
    ids = batch_for(stock, None)["input_ids"][: None if device.type == "cuda" else 1, :5]
    ours, theirs = (model.train()(ids, labels=ids).loss for model in (fused, stock))
    assert calls == {"rms_norm": 2 * FAMILIES[family] + 1, "rotary": 2, "glu": 2}
    assert relative_error(ours, theirs) < 1e-5
    (ours + theirs).backward()
    for (name, found), expected in zip(fused.named_parameters(), stock.parameters(), strict=True):
        assert relative_error(found.grad, expected.grad) < 1e-4, name


@pytest.mark.parametrize("padding", ["left", "right", None])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "gpt2"])
def test_it_composes_with_the_other_patches(family, padding, device, calls):
    stock = tiny_model(family, "eager", **FIELDS.get(family, {})).to(device)
    patched = copy.deepcopy(stock)
    report = attune.patch(patched, backend=None if device.type == "cuda" else "reference")
    assert [applied for applied, _ in details(report).values()] == [True, True]
    assert_matches(patched, stock, batch_for(stock, padding))
    assert calls["rotary"] == calls["glu"] == (0 if family == "gpt2" else 2)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_stock(family, autocast, device, kernels, calls):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    models = pair(family, device, kernels)
    exact = copy.deepcopy(models[0]).to(torch.float32 if autocast else half).double()
    batch = batch_for(exact, None) if device.type == "cuda" else short_batch(exact)
    truth = real_outputs(exact, batch)
    true_gradients = gradients(exact, loss_of(truth))
    errors = []
    for model in models:
        with torch.autocast(device.type, half, enabled=autocast):
            out = real_outputs(model if autocast else model.to(half), batch)
        assert out.dtype == half
        errors.append((relative_error(out, truth), relative_error(gradients(model, loss_of(out)), true_gradients)))
    assert calls["glu"] == 2
    assert all(ours <= 2 * theirs for theirs, ours in zip(*errors, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_residual_add_is_part_of_the_norm(family, monkeypatch):
    def spy(x, weight, residual, **options):
        added.append(residual is not None)
        return rms_norm(x, weight, residual, **options)

    added, (_, fused) = [], pair(family, "cpu", "reference")
    monkeypatch.setattr(norm, "rms_norm", spy)
    fused(**short_batch(fused))
    assert sum(added) == 2


def test_greedy_tokens_are_stock(device, kernels, calls):
    stock, fused = pair("qwen3", device, kernels)
    options = {**short_batch(stock), "max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    assert torch.equal(fused.generate(**options), stock.generate(**options))
    assert calls["rotary"] == 6


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3"])
@pytest.mark.parametrize("kind", ["forward", "pre", "backward", "global"])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_every_hook_sees_what_stock_shows_it(family, kind, device):
    def seen_in(model):
        names = {module: name for name, module in model.model.layers[1].named_modules() if name}
        seen = {}

        def hook(module, *values):
            if module in names:
                leaves = torch.utils._pytree.tree_leaves(values)
                seen[names[module]] = [x.detach().clone() for x in leaves if isinstance(x, torch.Tensor)]

        with ExitStack() as handles:
            if kind == "global":
                handles.enter_context(nn.modules.module.register_module_forward_hook(hook))
            else:
                method = {"forward": "forward_hook", "pre": "forward_pre_hook", "backward": "full_backward_hook"}[kind]
                for module in names:
                    handles.enter_context(getattr(module, f"register_{method}")(hook))
            loss_of(real_outputs(model, short_batch(model))).backward()
        return seen

    stock, fused = (tiny_model(family, **FIELDS.get(family, {})).to(device) for _ in range(2))
    fuse(fused, "reference")
    expected = seen_in(stock)
    assert {"input_layernorm", "post_attention_layernorm", "mlp.down_proj"} <= expected.keys()
    torch.testing.assert_close(seen_in(fused), expected, atol=1e-4, rtol=1e-4)


def test_hooks_may_edit_results_in_place_and_hidden_states_are_stock(device, kernels):
    stock, fused = pair("llama", device, kernels)
    for model in (stock, fused):
        for part in (model.model.layers[0].mlp, model.model.layers[1].post_attention_layernorm, model.model.norm):
            part.register_forward_hook(lambda module, args, out: out.mul_(1.5))
    assert_matches(fused, stock, short_batch(stock))
    ours, theirs = (model(**short_batch(stock), output_hidden_states=True).hidden_states for model in (fused, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap_first", [False, True])
def test_lora_and_a_saved_norm_train_as_on_stock(wrap_first, device, kernels, calls):
    def adapted(model):
        torch.manual_seed(1)
        saved = ["post_attention_layernorm"]
        return get_peft_model(
            model, LoraConfig(target_modules="all-linear", modules_to_save=saved, init_lora_weights=False)
        )

    stock, fused = pair("llama", device, kernels, mlp_bias=True)
    stock, fused = (
        adapted(stock),
        adapted(tiny_model("llama", "eager", mlp_bias=True).to(device) if wrap_first else fused),
    )
    if wrap_first:
        fuse(fused, kernels)
    assert_matches(fused, stock, short_batch(stock))
    assert calls["glu"] == calls["rotary"] == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_recomputes_as_it_ran(reentrant, device, kernels, calls):
    stock, fused = pair("llama", device, None)
    fused.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = short_batch(stock)
    with attune.use_backend(kernels):
        loss = loss_of(real_outputs(fused, batch))
    assert relative_error(gradients(fused, loss), gradients(stock, loss_of(real_outputs(stock, batch)))) < 1e-4
    assert calls["rotary"] == 4


def test_checkpointing_repeats_no_more_products_than_stock(device, kernels):
    class Products(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
            return op(*args, **(kwargs or {}))

    def operations(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        loss = loss_of(real_outputs(model, short_batch(model)))
        with Products() as products:
            loss.backward()
        return products.count

    stock, fused = pair("llama", device, kernels)
    assert operations(fused) == operations(stock) > 0


def test_without_a_fusing_backend_the_bits_are_stock(calls):
    stock, fused = pair("qwen3", "cpu", None, alone=True)
    batch = short_batch(stock)
    fused(**batch)
    assert not calls
    with attune.use_backend("reference"):
        fused(**batch)
    assert calls == {"rms_norm": 9, "glu": 2}
    calls.clear()
    assert torch.equal(fused(**batch).logits, stock(**batch).logits)
    assert not calls


def test_float64_func_and_compile_run_the_stock_code(device, kernels, calls):
    stock, fused = pair("llama", device, kernels, alone=True)
    batch = {**short_batch(stock), "use_cache": False}
    expected = stock(**batch).logits
    assert relative_error(torch.compile(fused, backend="eager", fullgraph=True)(**batch).logits, expected) < 1e-5
    torch.func.grad(lambda x: fused(inputs_embeds=x).logits.sum())(torch.randn(1, 3, 32, device=device))
    assert relative_error(fused.double()(**batch).logits, expected) < 1e-5
    assert not calls


def test_copies_pickles_and_device_hooks_stay_fused(device, calls):
    stock, fused = pair("gemma", device, "reference")
    hooked = copy.deepcopy(fused)
    for module in hooked.model.modules():
        add_hook_to_module(module, ModelHook())
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), hooked]
    nn.init.zeros_(fused.model.norm.weight)
    for model in copies:
        assert_matches(model, stock, short_batch(stock))
    assert (calls["rms_norm"], calls["rotary"]) == (15, 6)


def test_the_switch_is_remembered_and_unpatch_leaves_nothing(device, calls):
    model = tiny_model("llama").to(device)
    fields = [set(vars(module)) for module in model.modules()]
    for wanted, runs in ((None, 2), (False, 0), (None, 0), (True, 2)):
        calls.clear()
        report = attune.patch(model, "reference", fuse_layers=wanted)
        model(**short_batch(model))
        assert calls["glu"] == runs
        assert details(report)["model.layers.0"][0] == bool(runs)
    attune.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == fields


@pytest.mark.parametrize("wanted", [True, False])
def test_a_failed_patch_is_undone(wanted):
    model = tiny_model("llama")
    attune.patch(model, fuse_layers=not wanted)
    fields = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ZeroDivisionError):
        Patcher(model, Options("reference", fuse_layers=wanted)).apply([fuse_layers, lambda patcher: 1 / 0])
    assert [vars(module) for module in model.modules()] == fields


def test_a_later_wrapper_outlives_unpatch(calls):
    stock, fused = pair("llama", "cpu", "reference")
    for module in fused.model.layers[0].modules():
        module.forward = functools.partial(lambda inner, *args, **kwargs: inner(*args, **kwargs), module.forward)
    attune.unpatch(fused)
    assert torch.equal(fused(**short_batch(stock)).logits, stock(**short_batch(stock)).logits)
    assert not calls


class ShiftedNorm(modeling_gemma.GemmaRMSNorm):
    def _norm(self, x):
        return super()._norm(x) + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpus_rotary_embedding_has_stocks_bits_in_fewer_operations(family, dtype):
    plain = tiny_model(family).to(dtype)
    rolled = copy.deepcopy(plain)
    attune.patch(plain, fuse_layers=False)
    attune.patch(rolled)
    batch, steps = batch_for(plain, "left"), []
    attention._signs.cache_clear()
    with torch.inference_mode():
        rolled(**batch)
    for model in (rolled, plain):
        model(**batch)
        with count_budget() as budget:
            logits = model(**batch).logits
            steps.append((logits, gradients(model, loss_of(logits)), budget))
    torch.testing.assert_close(steps[0][:2], steps[1][:2], rtol=0, atol=0)
    assert steps[0][2].total.operations < steps[1][2].total.operations


@pytest.mark.gpu
def test_a_model_that_ran_on_the_cpu_fuses_after_a_move(device, calls):
    stock, fused = pair("llama", "cpu", None)
    fused(**short_batch(stock))
    assert_matches(fused.to(device), stock.to(device), short_batch(stock))
    assert calls == {"rms_norm": 5, "rotary": 2, "glu": 2}


def test_a_changed_part_stays_stock_and_is_reported(calls):
    def changed():
        model = tiny_model("gemma", hidden_act="mish")
        first, second = model.model.layers
        first.input_layernorm = ShiftedNorm(32)
        first.post_attention_layernorm.forward = torch.tanh
        second.forward = lambda x, **kwargs: x
        return model

    stock, patched = changed(), changed()
    found = details(attune.patch(patched, "reference"))
    assert found["model.layers.0"] == (
        True,
        "GemmaDecoderLayer: fused where backend 'reference' has them: rotary embedding",
    )
    assert not found["model.layers.1"][0]
    assert "replaced or wrapped" in found["model.layers.1"][1]
    assert_matches(patched, stock, short_batch(stock))
    assert calls == {"rotary": 1, "rms_norm": 1}  # the final one


def test_a_later_change_to_the_models_file_is_honoured(monkeypatch, calls):
    stock, fused = pair("llama", "cpu", "reference")
    fused(**short_batch(stock))
    calls.clear()
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda norm, x: norm.weight * x.tanh())
    assert_matches(fused, stock, short_batch(stock))
    assert calls == {"glu": 2}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("olmo2", {"rms_norm": 9, "rotary": 2, "glu": 2}),
        ("smollm3", {"rms_norm": 5, "rotary": 1, "glu": 2}),
        ("nanochat", {"glu": 2}),
        ("mixtral", {"rms_norm": 5, "rotary": 2}),
    ],
)
def test_only_the_parts_that_give_our_numbers_are_fused(family, expected, calls):
    """SmolLM3's second layer has no positions, and NanoChat's rotary embedding turns the other way."""
    stock, fused = pair(family, "cpu", "reference")
    assert_matches(fused, stock, short_batch(stock))
    assert calls == expected


class OwnNorm(nn.Module):
    def __init__(self, change=lambda x: x):
        super().__init__()
        self.weight, self.small, self.change = nn.Parameter(torch.linspace(0.5, 2, 32)), 1e-3, change

    def forward(self, x):
        wide = self.change(x.float())
        return (wide * (wide.square().mean(-1, keepdim=True) + self.small) ** -0.5).to(x.dtype) * self.weight


@pytest.mark.parametrize(
    ("change", "is_fused"),
    [
        (lambda x: x, True),
        (lambda x: x.clamp(-50, 50), False),
        (torch.Tensor.detach, False),
        (lambda x: x + 1e-5, False),
    ],
    ids=["the same", "clamped", "detached", "shifted"],
)
def test_a_part_of_the_users_own_is_judged_by_its_numbers(change, is_fused, calls):
    stock, fused = (tiny_model("llama", num_hidden_layers=1) for _ in range(2))
    for model in (stock, fused):
        model.model.layers[0].post_attention_layernorm = OwnNorm(change)
    fuse(fused, "reference")
    assert_matches(fused, stock, short_batch(stock))
    assert calls["rms_norm"] == 2 + is_fused


def test_a_model_on_the_meta_device_is_recognised():
    with torch.device("meta"):
        report = fuse(tiny_model("qwen3"), "reference")
    assert all(detail.endswith("gated activation, norms, rotary embedding") for _, detail in details(report).values())


def test_a_users_own_layer_runs_its_own_code_around_the_fused_parts(calls):
    class Noting(modeling_llama.LlamaDecoderLayer):
        def forward(self, x, **kwargs):
            seen.append(x.shape)
            return super().forward(x, **kwargs) * len(seen)

    seen, (stock, fused) = [], pair("llama", "cpu", None)
    for model in (stock, fused):
        model.model.layers[0].__class__ = Noting
    fuse(fused, "reference")
    assert not seen
    ours = [fused(**short_batch(stock)).logits for _ in range(2)]
    seen.clear()
    assert all(relative_error(it, stock(**short_batch(stock)).logits) < 1e-5 for it in ours)
    assert calls["rotary"] == 4
