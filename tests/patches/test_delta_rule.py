"""Hybrids of attention and the gated delta rule, against stock."""

import copy
import functools
import inspect
import os
import pickle
import sys

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.backends.triton import TritonBackend
from optimum.attune.patches.delta_rule import recognition
from optimum.attune.runtime import stack_store
from tests.patches.decoding.simulated import counted_graphs
from tests.patches.padding.cases import PACKED, PADDED, assert_same_step, labelled, shapes_seen
from tests.patches.tiny import batch_for, gradients, relative_error
from tests.sweep.models import build

PACKING = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "lara_mini")
OTHERS = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")
QWEN = PACKING[0]


def each(families):
    return pytest.mark.parametrize("family", [it for it in families if it in transformers.CONFIG_MAPPING])


@functools.cache
def _stock(family):
    """With gentle gates: on hard ones, stock's own gradients are 4e-4 from float64's."""
    model = build(family)
    for name, weight in model.named_parameters():
        weight.data -= 3 * name.endswith("A_log")
    return model


def pair(family, device, **options):
    stock = copy.deepcopy(_stock(family)).to(device).train()
    patched = copy.deepcopy(stock)
    attune.patch(patched, **{"skip_padding": True} | options)
    return stock, patched


def taken(model, path="delta"):
    return attune.stats(model).paths[path].taken


def delta_layer(model):
    return next(it for it in model.modules() if type(it).__name__.endswith("GatedDeltaNet"))


def cache_of(outputs):
    name = "cache" if "cache" in outputs else "past_key_values"
    return {name: outputs[name]}


def documents(device):
    """One row with three, one of them shorter than the convolution."""
    ids = torch.randint(3, 90, (1, 13), generator=torch.Generator().manual_seed(0)).to(device)
    lengths = (6, 5, 2)
    positions = torch.cat([torch.arange(it) for it in lengths])[None].to(device)
    return {"input_ids": ids, "position_ids": positions}, ids.split(lengths, dim=1)


@each(PACKING + OTHERS)
def test_loss_and_gradients(family, device):
    stock, patched = pair(family, device, fuse_loss=True)
    batch = labelled(stock, "right") | {"use_cache": False}
    if family in PACKING:
        assert_same_step(patched, stock, batch, PACKED)
    else:
        ours, theirs = (model(**batch).loss for model in (patched, stock))
        assert relative_error(ours, theirs) < 1e-5
        assert relative_error(gradients(patched, ours), gradients(stock, theirs)) < 1e-4
    assert taken(patched)
    assert not attune.stats(patched).paths["delta"].not_taken


@each(PACKING + OTHERS)
def test_greedy_tokens(family, device):
    stock, patched = pair(family, device)
    options = batch_for(stock, "left") | {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(patched.eval().generate(**options), stock.eval().generate(**options))
    assert taken(patched) >= 2


@each(PACKING[::2])
def test_a_packed_document_equals_the_same_one_alone(family, device):
    (stock, patched), (batch, alone) = pair(family, device), documents(device)
    with shapes_seen() as seen:
        ours = patched(**batch, use_cache=False).logits
    theirs = torch.cat([stock(it).logits for it in alone], dim=1)
    assert seen == {(1, 13)}
    assert relative_error(ours, theirs) < 1e-4
    assert relative_error(gradients(patched, ours.sin().sum()), gradients(stock, theirs.sin().sum())) < 1e-4


def test_a_cache_of_documents_holds_the_last_ones_states(device):
    (stock, patched), (batch, alone) = pair(QWEN, device), documents(device)
    ours, theirs = (cache_of(it).popitem()[1].layers[0] for it in (patched(**batch), stock(alone[-1])))
    assert relative_error(ours.recurrent_states[0], theirs.recurrent_states[0]) < 1e-4
    assert relative_error(ours.conv_states[0], theirs.conv_states[0]) < 1e-5


@pytest.mark.skipif(not (torch.cuda.is_available() or os.environ.get("ATTUNE_COMPILE_ALL")), reason="slow to trace")
def test_documents_stay_apart_under_a_compiler(device):
    (_, patched), (batch, _) = pair(QWEN, device), documents(device)
    compiled = torch.compile(patched.model, backend="eager", fullgraph=True)
    assert relative_error(compiled(**batch, use_cache=False)[0], patched.model(**batch, use_cache=False)[0]) < 1e-5


@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_packed_call_fills_its_cache_as_stock_does(padding, device):
    stock, patched = pair(QWEN, device)
    batch = batch_for(stock, padding)
    following = {"input_ids": batch["input_ids"][:1, :2].expand(3, 2)}
    following["attention_mask"] = torch.nn.functional.pad(batch["attention_mask"], (0, 2), value=1)
    with torch.no_grad():
        with shapes_seen() as seen:
            ours = cache_of(patched(**batch))
        theirs = cache_of(stock(**batch))
        assert seen == PACKED
        assert relative_error(patched(**following, **ours).logits, stock(**following, **theirs).logits) < 1e-4


def test_a_padded_position_that_is_scored_is_stocks(device):
    stock, patched = pair(QWEN, device)
    batch = batch_for(stock, "left") | {"use_cache": False}
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(patched, stock, batch, {(1, 23)})


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_shared_prefix_is_computed_once(use_cache, device):
    stock, patched = pair(QWEN, device)
    batch = labelled(stock, "right") | {"use_cache": use_cache}
    batch["input_ids"][1, :5] = batch["input_ids"][0, :5]
    assert_same_step(patched, stock, batch, PACKED)
    assert taken(patched, "prefixes") == 1


@pytest.mark.parametrize("cause", ["hole", "bias"])
def test_padding_that_reaches_real_tokens_stays(cause, device):
    stock, patched = pair(QWEN, device)
    batch = labelled(stock, "left")
    if cause == "hole":
        batch["attention_mask"][0, 4] = 0
        batch["labels"][0, 4:6] = -100
    for projection in [delta_layer(it).in_proj_qkv for it in (stock, patched)] if cause == "bias" else ():
        projection.bias = torch.nn.Parameter(torch.ones_like(projection.weight[:, 0]))
    attune.patch(patched)
    assert_same_step(patched, stock, batch, PADDED)
    assert taken(patched)


def test_checkpointing(device):
    stock, patched = pair(QWEN, device)
    patched.gradient_checkpointing_enable()
    assert_same_step(patched, stock, labelled(stock, "right"), PACKED)


def test_a_recorded_pass_takes_each_batchs_own_sequences(device):
    with counted_graphs(device, trains=True):
        stock, patched = pair(QWEN, device)
        for step in range(stack_store.ORDINARY_CALLS + 2):
            batch = {name: it.roll(step, 0) for name, it in labelled(stock, "right").items()} | {"use_cache": False}
            ours, theirs = (model(**batch).loss for model in (patched, stock))
            assert relative_error(gradients(patched, ours), gradients(stock, theirs)) < 1e-4
    assert taken(patched, "graphs") >= 2


def test_gradients_flow_through_a_carried_cache(device):
    """Stock overwrites the state that autograd saved."""
    stock, patched = pair(QWEN, device)
    ids = batch_for(stock, None)["input_ids"]
    ours = patched(ids[:, 6:], **cache_of(patched(ids[:, :6]))).logits.sin().sum()
    assert relative_error(gradients(patched, ours), gradients(stock, stock(ids).logits[:, 6:].sin().sum())) < 1e-4


def test_the_fused_kernels_run_and_decode_in_place(device, monkeypatch):
    pytest.importorskip("triton")
    stock, patched = pair("olmo_hybrid", device, backend="triton")
    calls = []
    for name in ("gated_delta_rule", "short_convolution", "gated_norm", "delta_step"):
        method = getattr(TritonBackend, name)
        if (
            name == "gated_delta_rule" and device.type != "cuda"
        ):  # It is slow in the interpreter, and has its own tests.
            method = type(registry.REFERENCE).gated_delta_rule
        spy = functools.partialmethod(
            lambda self, name, method, *a, **k: calls.append(name) or method(self, *a, **k), name, method
        )
        monkeypatch.setattr(TritonBackend, name, spy)
    ours, theirs = delta_layer(patched), delta_layer(stock)
    caches = [transformers.DynamicCache(config=stock.config) for _ in range(2)]
    places = set()
    with torch.no_grad():
        for x in torch.randn(1, 5, stock.config.hidden_size, device=device).split([3, 1, 1], dim=1):
            assert relative_error(ours(x, caches[0]), theirs(x, caches[1])) < 1e-4
            kept = caches[0].layers[ours.layer_idx]
            places.add((kept.conv_states[0].data_ptr(), kept.recurrent_states[0].data_ptr()))
    assert calls == ["short_convolution", "gated_delta_rule", "gated_norm", "delta_step", "delta_step"]
    assert len(places) == 1
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    assert getattr(kept, "cumulative_length_linear", 5) == 5


def test_a_layer_that_computes_something_else_is_left_and_its_documents_still_part(device):
    stock, patched = pair(QWEN, device)
    for model in (stock, patched):
        delta_layer(model).activation = "relu"
    batch, alone = documents(device)
    theirs = torch.cat([stock(it).logits for it in alone], dim=1)
    assert relative_error(patched(**batch).logits, theirs) < 1e-4
    assert list(attune.stats(patched).paths["delta"].not_taken) == [
        "it does not give the numbers of the gated delta rule"
    ]
    with pytest.warns(UserWarning, match="runs its own code"):
        report = attune.patch(patched, skip_padding=True)
    assert not next(it for it in report.entries if it.patch == "delta").applied


def test_a_layer_is_recognised_where_a_gpu_library_has_taken_its_functions(device, monkeypatch):
    """transformers 5.17 hands CPU tensors to that library too."""
    file = sys.modules[type(delta_layer(_stock(QWEN))).__module__]
    source = "def wrapper(*args, **kwargs): raise RuntimeError('needs a GPU')"
    exec(source, names := {"__name__": "transformers.integrations.hub_kernels"})
    wrapper = functools.wraps(inspect.unwrap(recognition._function_in(file.torch_chunk_gated_delta_rule)))(
        names["wrapper"]
    )
    monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", wrapper)
    patched = pair(QWEN, device)[1]
    patched(**batch_for(patched))
    assert taken(patched)


def test_a_hook_on_the_norm_runs(device):
    stock, patched = pair(QWEN, device, skip_padding=None)
    for model in (stock, patched):
        delta_layer(model).norm.register_forward_hook(lambda module, inputs, out: out * 2)
    assert_same_step(patched, stock, labelled(stock, "right"), PADDED)


def test_a_pickle_stays_patched_and_unpatch_restores(device):
    stock, patched = pair(QWEN, device)
    loaded, batch = pickle.loads(pickle.dumps(patched)), labelled(stock, "right")
    assert_same_step(loaded, stock, batch, PACKED)
    attune.unpatch(patched)
    assert torch.equal(patched(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("way", ["mode", "reset", "removed"])
def test_layers_that_lose_their_forward_get_it_back_or_keep_their_padding(way, device):
    """Picking Hub kernels clears it, and transformers does that on each change of mode."""
    stock, patched = pair(QWEN, device)
    if way == "removed":
        del patched.model.layers[0].linear_attn.forward
    else:
        pytest.importorskip("kernels")
        if device.type != "cpu" or not hasattr(patched, "reset_kernels"):
            pytest.skip("it would fetch kernels, or this transformers cannot reset them")
        patched.set_use_kernels(True)
        patched.eval().train() if way == "mode" else patched.reset_kernels()
    batch = labelled(stock, "right") | {"use_cache": False}
    ours, theirs = (it(**batch).loss for it in (patched, stock))
    assert relative_error(gradients(patched, ours), gradients(stock, theirs)) < 1e-4
    assert taken(patched, "padding") == (way != "removed")


def test_the_report_says_that_a_hybrid_skips_padding():
    report = attune.patch(copy.deepcopy(_stock(QWEN)))
    assert [it.applied for it in report.entries if it.patch == "padding"] == [True]
    assert "its own code" not in str(report)
