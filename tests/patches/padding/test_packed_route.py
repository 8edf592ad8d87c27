import copy
import functools
import inspect
import pickle
import warnings

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.backends import devices
from tests.patches.spies import host_reads_and_copies
from tests.patches.tiny import LENGTH, batch_for, relative_error

from .cases import (
    DECODERS,
    FAMILIES,
    PACKED,
    PADDED,
    WITH_TWO_READ,
    assert_same_step,
    assert_same_tokens,
    labelled,
    pair,
    shapes_seen,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_every_gradient_match_stock(family, device):
    stock, patched = pair(family, device)
    for padding, shapes in {"left": PACKED, "right": PACKED, "ones": PADDED, None: PADDED}.items():
        assert_same_step(patched, stock, labelled(stock, padding), shapes)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_matches_stock(family, device):
    stock, patched = pair(family, device, "ForSequenceClassification")
    labels = torch.tensor([0, 1, 1], device=device)
    assert_same_step(patched, stock, {**batch_for(stock, "right"), "labels": labels}, PACKED)
    # BERT pools the first position.
    left = WITH_TWO_READ if family == "bert" else PACKED
    assert_same_step(patched, stock, {**batch_for(stock, "left"), "labels": labels}, left)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_token_classifier_matches_stock(family, device):
    stock, patched = (model.eval() for model in pair(family, device, "ForTokenClassification"))
    batch = batch_for(stock, "left")
    labels = batch["input_ids"] % 2
    assert_same_step(patched, stock, {**batch, "labels": labels.masked_fill(batch["input_ids"] == 0, -100)}, PACKED)
    assert_same_step(patched, stock, {**batch, "labels": labels}, PADDED)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bert"])
def test_outputs_have_the_callers_shape(family, device):
    stock, patched = pair(family, device, "base")
    batch = batch_for(stock, "right")
    if family in ("gpt2", "bert"):
        batch["token_type_ids"] = batch["input_ids"] % 2
    real, ids = batch["attention_mask"].bool(), batch.pop("input_ids")
    with shapes_seen() as seen:
        ours = patched(ids, **batch, output_hidden_states=True)
        as_tuple = patched(inputs_embeds=patched.get_input_embeddings()(ids), **batch, return_dict=False)
    theirs = stock(ids, **batch, output_hidden_states=True)
    assert seen == PACKED
    assert list(ours) == list(theirs)
    for actual, expected in zip((ours[0], *ours.hidden_states), (theirs[0], *theirs.hidden_states), strict=True):
        assert actual.isfinite().all()
        assert relative_error(actual[real], expected[real]) < 1e-4
    assert type(as_tuple) is tuple
    assert len(as_tuple) == len(theirs) - 1
    torch.testing.assert_close(as_tuple[0], ours[0])
    if family == "bert":
        assert relative_error(ours.pooler_output, theirs.pooler_output) < 1e-4


@pytest.mark.parametrize("family", DECODERS)
@torch.no_grad()
def test_the_cache_that_comes_back_continues_as_stocks(family, device):
    stock, patched = pair(family, device)
    batch = batch_for(stock, "left")
    with shapes_seen() as seen:
        caches = [model(**batch).to_tuple()[1] for model in (patched, stock)]
    assert seen == PACKED
    assert type(caches[0]) is type(caches[1])
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    ours, theirs = (
        model(batch["input_ids"][:, -1:], attention_mask=mask, past_key_values=cache).logits
        for model, cache in zip((patched, stock), caches, strict=True)
    )
    assert relative_error(ours, theirs) < 1e-4


@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("gpt2", True), ("bert", True), ("mistral", False)])
def test_holes_keep_their_positions_and_a_window_counts_them(family, packs, device):
    stock, patched = pair(family, device)
    batch = batch_for(stock, "right")
    batch["attention_mask"][0, 2:5] = 0
    shapes = {(1, 18)} if packs else PADDED
    assert_same_tokens(patched, stock, batch, shapes)
    assert_same_tokens(patched, stock, {**batch, "position_ids": batch["attention_mask"].cumsum(1)}, shapes)


def test_rows_without_a_real_token(device):
    stock, patched = pair("llama", device)
    batch = batch_for(stock, "right")
    batch["attention_mask"][1] = 0
    assert_same_tokens(patched, stock, batch, {(1, 14)})
    assert patched(batch["input_ids"], attention_mask=batch["attention_mask"] * 0).logits.isfinite().all()


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_frequencies_follow_the_padded_length(kind, device):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 8}
    stock, patched = pair("llama", device, rope_parameters=rope, max_position_embeddings=8 if kind == "dynamic" else 32)
    batch = {name: tensor[1:] for name, tensor in batch_for(stock, "right").items()}
    assert_same_tokens(patched, stock, batch, {(1, 7 + 3 + 1)})


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant, device):
    peft = pytest.importorskip("peft")
    stock, _ = pair("llama", device)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stock = peft.get_peft_model(stock, config).train()
    patched = copy.deepcopy(stock)
    attune.patch(patched, skip_padding=True)
    assert_same_step(patched, stock, labelled(stock, "left"), PACKED)
    batch = batch_for(stock, "right")
    assert_same_step(patched, stock, {**batch, "labels": batch["input_ids"]}, PADDED)


def test_a_reward_pair_under_ddp():
    stock, patched = pair("llama", "cpu", "ForSequenceClassification", num_labels=1)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with shapes_seen() as seen:
            for model in (torch.nn.parallel.DistributedDataParallel(patched), stock):
                for _ in range(2):
                    chosen, rejected = (model(**batch_for(stock, side)).logits for side in ("left", "right"))
                    (chosen - rejected).sigmoid().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert seen == PACKED
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4


def test_trainer_skips_padding_with_its_defaults(tmp_path):
    pytest.importorskip("accelerate")
    stock, patched = pair("llama", "cpu")
    batch = labelled(stock, "right")
    rows = [{"text": "unused", **{name: tensor[row] for name, tensor in batch.items()}} for row in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
    )
    with shapes_seen() as seen:
        ours, theirs = (transformers.Trainer(m, arguments, train_dataset=rows).train() for m in (patched, stock))
    assert seen == PACKED
    assert ours.training_loss == pytest.approx(theirs.training_loss, rel=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "bert"])
@pytest.mark.parametrize("padding", ["right", "ones", "scored"])
def test_a_call_reads_the_device_once(family, padding, device, monkeypatch):
    _, patched = pair(family, device)
    batch = labelled(patched, padding.replace("scored", "right"))
    batch["position_ids"] = torch.arange(LENGTH, device=device)[None]
    if padding == "scored":
        batch["labels"] = batch["input_ids"]
    # As on an accelerator; the portable backend, unlike the CPU's own, looks at no values.
    monkeypatch.setattr(devices, "reads_are_free", lambda tensor: False)
    with attune.use_backend("portable"), host_reads_and_copies() as reads:
        patched(**batch)
    assert reads.count == 1


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once():
    _, patched = pair("llama", "cuda")
    batch = labelled(patched, "right")
    patched(**batch).loss.backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with shapes_seen() as seen, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patched(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert seen == PACKED
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_copies_are_patched_and_unpatch_leaves_nothing(device):
    stock, patched = pair("llama", device)
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_step(twin, stock, labelled(stock, "right"), PACKED)
    attune.unpatch(patched)
    assert [set(vars(module)) for module in patched.modules()] == [set(vars(module)) for module in stock.modules()]


def _mixing(x):
    return x.tanh() / x.std()


class _Mixing:
    def __call__(self, x):
        return _mixing(x)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(_mixing, PADDED), (functools.partial(_mixing), PADDED), (_Mixing(), PADDED), (torch.tanh, PACKED)],
    ids=["function", "partial", "object", "torch's"],
)
def test_a_function_in_place_of_a_part_keeps_the_padding_unless_it_is_a_librarys(function, shapes, device):
    stock, patched = pair("llama", device)
    assert_same_step(patched, stock, labelled(stock, "right"), PACKED)
    for model in (stock, patched):
        del model.model.layers[0].mlp.act_fn
        model.model.layers[0].mlp.act_fn = function
    assert_same_step(patched, stock, labelled(stock, "right"), shapes)
