"""Padding is skipped only when nothing is known to read it, and is watched afterwards."""

import copy
import functools
import warnings

import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from optimum.attune.patches.padding import reasons
from optimum.attune.runtime.evidence import CLEAN_PASSES
from tests.examples.saved_models import save_model
from tests.patches.spies import host_reads_and_copies
from tests.patches.tiny import batch_for, gradients, relative_error, stock_and_patched, tiny_model
from tests.sweep import fast_paths

from .cases import PACKED, PADDED, WITH_TWO_READ, assert_same_step, labelled, pair, shapes_seen

by_default = functools.partial(pair, skip_padding=None)


@pytest.fixture(autouse=True)
def _packing_pays(monkeypatch):
    monkeypatch.setattr(reasons, "_pays", lambda *_: True)


def own_step(model, padding, masked=True):
    """A loss of the caller's own. Returns the shapes that the layers ran on, and the gradients."""
    batch = batch_for(model, padding)
    with shapes_seen() as seen:
        output = model(**batch)[0]
    return seen, gradients(model, (output[batch["attention_mask"].bool()] if masked else output).sin().mean())


@pytest.mark.parametrize(("family", "head"), [("llama", None), ("llama", "base"), ("bert", None), ("gpt2", "base")])
def test_a_loss_that_leaves_padding_alone_earns_the_fast_path(family, head, device):
    stock, patched = by_default(family, device, head)
    for padding in ("right", "left"):  # Each side needs evidence of its own.
        expected = own_step(stock, padding)[1]
        for shapes in [PADDED] * CLEAN_PASSES + [PACKED] * 2:
            seen, found = own_step(patched, padding)
            assert seen == shapes
            assert relative_error(found, expected) < 1e-4


def test_a_loss_that_reads_padding_never_does(device):
    stock, patched = by_default("llama", device)
    expected = own_step(stock, "right", masked=False)[1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(CLEAN_PASSES + 2):
            seen, found = own_step(patched, "right", masked=False)
            assert seen == PADDED
            assert relative_error(found, expected) < 1e-4
    assert "a gradient reached a padded position" in attune.stats(patched).paths["padding"].not_taken


@pytest.mark.parametrize("factor", [0.0, torch.inf])
def test_gradients_that_are_all_zero_or_overflow_show_nothing(factor, device):
    _, patched = by_default("llama", device)
    for _ in range(CLEAN_PASSES + 1):
        (patched(**batch_for(patched, "right")).logits.sum() * factor).backward()
    assert [own_step(patched, "right")[0] for _ in range(CLEAN_PASSES + 1)] == [PADDED] * CLEAN_PASSES + [PACKED]


@pytest.mark.parametrize("wanted", [None, True])
def test_a_gradient_at_skipped_padding_warns_once_and_stops_the_skipping(wanted, device):
    stock, patched = pair("llama", device, skip_padding=wanted)
    for _ in range(CLEAN_PASSES):
        own_step(patched, "right")
    assert own_step(patched, "right", masked=False)[0] == PACKED
    with pytest.warns(UserWarning, match="skip_padding=False") as caught:
        steps = [own_step(patched, "right", masked=False) for _ in range(3)]
    assert len(caught) == 1
    assert all(seen == PADDED for seen, _ in steps)
    assert relative_error(steps[0][1], own_step(stock, "right", masked=False)[1]) < 1e-4
    attune.patch(patched, skip_padding=True)
    assert own_step(patched, "right")[0] == PACKED


def test_watching_costs_no_further_read(device, monkeypatch):
    _, patched = pair("llama", device)
    own_step(patched, "right")
    monkeypatch.setattr(reasons.devices, "reads_are_free", lambda tensor: False)
    with attune.use_backend("portable"), host_reads_and_copies() as reads:
        patched(**labelled(patched, "right")).loss.backward()
    assert reads.count == 1


class BiLstm(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.lstm = nn.LSTM(32, 1, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0].contiguous()


def _roll(module, args, output):
    output["last_hidden_state"] = output[0].roll(-1, 1)


READERS = {
    "a head that mixes positions": lambda model: setattr(model, "classifier", BiLstm().to(model.device)),
    "a hook on the base": lambda model: model.bert.register_forward_hook(_roll),
    "a hook on the classifier": lambda model: model.classifier.register_forward_hook(lambda *it: it[2].roll(-1, 1)),
}


@pytest.mark.parametrize("reader", [*READERS, "a hook on the head"])
def test_code_that_may_read_padding_gets_stocks_values(reader, device):
    stock, patched = (
        model.train() for model in by_default("bert", device, "ForTokenClassification", classifier_dropout=0.0)
    )
    batch = batch_for(stock, "right")
    batch["labels"] = (batch["input_ids"] % 2).masked_fill(batch["attention_mask"] == 0, -100)
    assert_same_step(patched, stock, batch, PACKED)
    for model in (stock, patched):
        if reader == "a hook on the head":
            model.register_forward_hook(lambda module, args, out: type(out)(loss=out.logits.mean(), logits=out.logits))
        else:
            READERS[reader](model)
    with torch.no_grad():
        assert relative_error(patched(**batch).logits, stock(**batch).logits) < 1e-5
    for _ in range(CLEAN_PASSES + 1):
        assert_same_step(patched, stock, batch, PADDED)


@pytest.mark.parametrize(("family", "head"), [("bert", "base"), ("llama", None)])
@torch.no_grad()
def test_inference_that_hands_out_every_position_gets_stocks_values(family, head, device):
    stock, patched = by_default(family, device, head)
    batch = batch_for(stock, "right")
    assert relative_error(patched(**batch)[0], stock(**batch)[0]) < 1e-5


@pytest.mark.parametrize("family", ["llama", "bert"])
@torch.no_grad()
def test_a_classifier_skips_padding_in_inference_and_keeps_a_nan_in_its_row(family, device):
    stock, patched = by_default(family, device, "ForSequenceClassification")
    batch = batch_for(stock, "right")
    batch["input_ids"][0, 0] = 1
    for model in (stock, patched):
        model.get_input_embeddings().weight[1] = torch.nan
    with shapes_seen() as seen:
        ours = patched(**batch).logits
    assert seen == PACKED
    assert ours[0].isnan().all()
    assert relative_error(ours[1:], stock(**batch).logits[1:]) < 1e-5


@pytest.mark.parametrize(
    ("padding", "ignores", "smoothing", "shapes"),
    [
        ("right", False, 0.1, PADDED),
        ("left", True, 0.1, PADDED),
        ("right", True, 0.1, PADDED | PACKED),
        ("left", True, 0.0, WITH_TWO_READ),
    ],
)
def test_trainer_gives_stocks_update(padding, ignores, smoothing, shapes, tmp_path):
    """With label smoothing Trainer keeps the labels from the model. A row's first token is scored from left padding."""
    stock, patched = by_default("llama", "cpu")
    start = nn.utils.parameters_to_vector(stock.parameters())
    batch = batch_for(stock, padding)
    batch["labels"] = batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & ignores, -100)
    rows = [{name: x[row] for name, x in batch.items()} for row in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, label_smoothing_factor=smoothing, optim="sgd", learning_rate=0.5, use_cpu=True,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    with shapes_seen() as seen:
        trainers = [transformers.Trainer(model, arguments, train_dataset=rows) for model in (patched, stock)]
        losses = [trainer.train().training_loss for trainer in trainers]
    assert seen == shapes
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert relative_error(*(nn.utils.parameters_to_vector(it.parameters()) - start for it in (patched, stock))) < 1e-4


def test_a_base_under_peft_skips_padding_for_a_trainer_that_bypasses_the_head(tmp_path):
    peft, trl, datasets = map(pytest.importorskip, ("peft", "trl", "datasets"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_model(tmp_path, "llama"), pad_token="</s>")
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    stock = copy.deepcopy(model)
    attune.patch(model.base_model, skip_padding=True)
    rows = datasets.Dataset.from_list([{"input_ids": list(range(3, 3 + length))} for length in (11, 7, 3)])
    arguments = trl.SFTConfig(
        tmp_path, max_steps=2, use_cpu=True, bf16=False, save_strategy="no", report_to=[], disable_tqdm=True
    )
    with shapes_seen() as seen:
        ours, theirs = (
            trl.SFTTrainer(it, arguments, train_dataset=rows, processing_class=tokenizer).train()
            for it in (model, stock)
        )
    assert seen == PACKED
    assert ours.training_loss == pytest.approx(theirs.training_loss, rel=1e-5)


@pytest.mark.pretrained
def test_a_pipeline_hands_out_stocks_vectors_for_padding():
    pipeline = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A rather long sentence about nothing much. " * 8, "Short."]
    expected = pipeline(texts, batch_size=2, return_tensors=True)
    attune.patch(pipeline.model)
    assert (
        relative_error(torch.cat(pipeline(texts, batch_size=2, return_tensors=True), 1), torch.cat(expected, 1)) < 1e-5
    )


_SIDE_LOSSES = {
    "logits": ("llama", {}, lambda outputs: outputs.logits.square().mean()),
    "routers": ("mixtral", {"output_router_logits": True}, lambda outputs: outputs.router_logits[0].square().mean()),
    "encoder": ("t5", {}, lambda outputs: outputs.encoder_last_hidden_state.square().mean()),
}


@pytest.mark.parametrize("reads", _SIDE_LOSSES)
def test_a_loss_beside_the_heads_is_noticed_even_if_it_has_no_gradient_at_zero(reads, device, monkeypatch):
    monkeypatch.setattr("optimum.attune.backends.devices.packing_cost", lambda tokens: 0)
    family, fields, side_loss = _SIDE_LOSSES[reads]
    stock, patched = stock_and_patched(family, device, **fields)

    def step(model):
        outputs = model.train()(**fast_paths.labelled(model, "right"))
        return gradients(model, outputs.loss + side_loss(outputs))

    step(patched)
    assert attune.stats(patched).paths["padding"].taken
    assert relative_error(step(patched), step(stock)) < 1e-4
    with pytest.warns(UserWarning, match="a gradient reached a padded position"):
        assert relative_error(step(patched), step(stock)) < 1e-4
