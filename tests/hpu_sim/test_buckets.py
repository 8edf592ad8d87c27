"""Ragged training batches: few shapes on the card, and the CPU's results in the caller's shape."""

import copy

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.backends.devices import training_length
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.models import expected_and_patched, gradients_of, moved
from tests.patches.tiny import batch_for, loss_of, relative_error, tiny_config

HPU = torch.device("hpu")
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6]])


def test_the_lengths_are_few_and_hold_their_batch():
    assert sorted({training_length(it, HPU) for it in range(2, 2049)}) == [128, 256, 512, 768, 1024, 1536, 2048]
    assert all(it <= training_length(it, HPU) <= 1.25 * it for it in range(2049, 40_000))


def test_a_hundred_ragged_batches_take_at_most_eight_shapes(monkeypatch):
    kernels = "habana_frameworks.torch.hpex.kernels"  # Only shapes count here, and 2,048 tokens squared would be slow.
    monkeypatch.setattr(f"{kernels}._hidden_keys", lambda *sizes: None)
    monkeypatch.setattr(f"{kernels}._attend", lambda q, k, v, *rest: v + (q + k)[..., :1])
    narrow = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    config = tiny_config("llama", **narrow, hidden_size=8, max_position_embeddings=4096, vocab_size=8)
    attune.patch(model := transformers.LlamaForCausalLM(config).to(HPU), fuse_loss=True)
    lengths = (2048 ** torch.linspace(0.2, 1, 100)).round().int()[torch.randperm(100)].tolist()
    batches = [torch.randint(1, 8, (1, length)).to(HPU) for length in lengths]
    with logged() as log:
        for ids in batches:
            model.train()(ids, attention_mask=ids, labels=ids, use_cache=False).loss.backward()
    assert len(set(lengths)) > 80
    assert 0 < len([it for it in log.shapes if it[0] == "FusedSDPA"]) <= 8
    assert log.reads == []
    if IS_LAZY:  # A forward and a backward pass for each.
        assert len([graph for graph in log.graphs() if any("mm" in name for name, _ in graph)]) <= 2 * 8


def after_another_length(model):
    """The first length that a model meets is never padded."""
    model.train()(torch.ones(1, 3, dtype=torch.long).to(model.device))
    return model


def labelled(model, padding="right"):
    batch = batch_for(model, padding)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)}


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.is_contiguous(), ours.shape) == (True, theirs.shape)
        assert relative_error(ours.detach().cpu(), theirs.detach()) < 1e-4
    elif isinstance(theirs, transformers.Cache):
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert_same(*([it.keys.contiguous() for it in cache.layers] for cache in (ours, theirs)))
    else:
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))
        for pair in zip(*(it.values() if isinstance(it, dict) else it for it in (ours, theirs)), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize(
    ("name", "padding", "options"),
    [
        ("Llama", "right", {"output_hidden_states": True, "use_cache": True}),
        ("Llama", None, {"return_dict": False}),
        ("Llama", None, {"position_ids": POSITIONS}),
        ("Llama", "left", {"logits_to_keep": 3, "labels": None}),
        ("GPT-2", "right", {}),
        ("roberta", None, {}),
        ("mixtral", "right", {"output_router_logits": True}),
        ("qwen3_5_text", "left", {}),
        ("RWKV-4", "right", {}),
        ("RWKV-6", "left", {}),
        ("GSA", None, {"position_ids": POSITIONS}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_results_are_the_cpus_in_the_callers_shape(name, padding, options):
    expected, model = expected_and_patched(name, "hpu")
    batch = labelled(expected, padding) | {"use_cache": False} | options
    ours, theirs = after_another_length(model)(**moved(batch, HPU)), expected.train()(**batch)
    assert attune.stats(model).paths["shapes"].taken == 1
    assert_same(ours, theirs)
    for outputs in (ours, theirs):
        loss_of(outputs[0]).backward()
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


@pytest.mark.parametrize("pad", [0, None, -1])
def test_a_classifier_finds_its_last_token(pad):
    expected = transformers.LlamaForSequenceClassification(tiny_config("llama", pad_token_id=pad, use_cache=False))
    attune.patch(model := copy.deepcopy(expected).to(HPU))
    batch = {name: x[1:2] for name, x in batch_for(expected, "right").items()} | {"labels": torch.tensor([1])}
    assert_same(after_another_length(model)(**moved(batch, HPU)), expected.train()(**batch))
    assert attune.stats(model).paths["shapes"].taken == 1


def test_a_hybrids_returned_state_holds_no_padding():
    expected, model = expected_and_patched("qwen3_5_text", "hpu")
    results = []
    for one in (after_another_length(model).eval(), expected):
        ids = batch_for(one, None)["input_ids"]
        results.append(one(ids[:, -1:], past_key_values=one(ids[:, :-1]).past_key_values).logits)
    assert_same(*results)
    assert list(attune.stats(model).paths["shapes"].not_taken) == ["the call returns a state; pass use_cache=False"]


def test_a_new_length_compiles_only_the_copies_into_and_out_of_its_bucket():
    expected, model = expected_and_patched("Llama", "hpu", use_cache=False)
    attune.patch(after_another_length(model), fuse_loss=True)
    logs = []
    for length in (11, 11, 9):
        batch = moved({name: x[:, :length] for name, x in labelled(expected).items()}, HPU)
        with logged() as log:
            model(**batch, use_cache=False).loss.backward()
        logs.append(log)
    assert {name for name, _ in logs[2].shapes - logs[1].shapes} == {"aten.constant_pad_nd.default"}
    if IS_LAZY:
        (new,) = logs[2].graphs() - logs[1].graphs()
        assert len(new) == 3


def test_one_length_is_never_padded_and_a_hook_sees_the_callers_shape():
    expected, model = expected_and_patched("Llama", "hpu")
    batch, seen = moved(labelled(expected), HPU), []
    for _ in range(2):
        model.train()(**batch)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: seen.append(out.shape[1]))
    after_another_length(model)
    shapes = attune.stats(model).paths["shapes"]
    assert (shapes.taken, seen) == (0, [3])
    assert list(shapes.not_taken) == ["LlamaMLP has a hook or a replaced forward"]
