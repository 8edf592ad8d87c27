"""`patch` on a Trainer, a pipeline and sentence-transformers' models."""

import pytest
import torch
import transformers

from optimum import attune
from tests.patches.padding.cases import labelled
from tests.patches.tiny import relative_error, tiny_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A wren.", "The river ran low that summer, and the mill stood still until the rain came back.", "Why not?"]


def trainer_of(tmp_path, kind=transformers.Trainer, **options):
    batch = labelled(model := tiny_model("llama"), "right")
    rows = [{name: x[row % 3] for name, x in batch.items()} for row in range(6)]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=3, max_steps=2, optim="sgd", learning_rate=0.5, save_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    return kind(None if "model_init" in options else model, arguments, train_dataset=rows, eval_dataset=rows, **options)


def taken(target, path):
    return attune.stats(target).paths[path].taken


def test_a_trainer_needs_no_logits_until_it_predicts(tmp_path):
    stock, trainer = trainer_of(tmp_path), trainer_of(tmp_path)
    assert str(attune.patch(trainer)).startswith("Trainer: ")
    assert trainer.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert taken(trainer, "loss") == taken(trainer, "padding") == 3
    ours, theirs = (torch.from_numpy(it.predict(it.eval_dataset[:1]).predictions) for it in (trainer, stock))
    assert relative_error(ours, theirs) < 1e-4
    attune.unpatch(trainer)
    assert vars(trainer).keys() == vars(stock).keys()


def test_a_subclass_with_its_own_loss_keeps_its_logits(tmp_path):
    class Distiller(transformers.Trainer):
        def compute_loss(self, model, inputs, **unused):
            return model(**inputs).logits[:, 0].square().mean()

    attune.patch(trainer := trainer_of(tmp_path, Distiller))
    trainer.train()
    assert taken(trainer, "loss") == 0


def test_the_users_switch_wins_and_a_new_model_is_patched_too(tmp_path):
    attune.patch(trainer := trainer_of(tmp_path, model_init=lambda: tiny_model("llama")), fuse_loss=False)
    first = trainer.model
    trainer.train()
    assert trainer.model is not first
    assert (taken(trainer, "loss"), taken(trainer, "padding")) == (0, 2)


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="got dict; a trainer or a pipeline"):
        attune.patch({})


@pytest.mark.pretrained
@pytest.mark.parametrize(("task", "skips"), [("fill-mask", True), ("feature-extraction", False)])
def test_a_pipeline(task, skips):
    pipeline = transformers.pipeline(task, "distilbert/distilbert-base-uncased", device="cpu", batch_size=3)

    def run():
        results = pipeline([f"{it} [MASK]" for it in TEXTS])
        return torch.tensor([it["score"] for row in results for it in row] if skips else results)

    expected = run()
    attune.patch(pipeline)
    assert relative_error(run(), expected) < 1e-4
    assert taken(pipeline, "padding") == skips


@pytest.mark.pretrained
@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers_skip_padding_at_once(kind):
    library = pytest.importorskip("sentence_transformers")
    model = getattr(library, kind)(MINILM, device="cpu")

    def run():
        if kind == "CrossEncoder":
            return model.predict([(TEXTS[0], it) for it in TEXTS], convert_to_tensor=True)
        return model.encode(TEXTS, convert_to_tensor=True)

    expected = run()
    attune.patch(model)
    assert relative_error(run(), expected) < 1e-5
    assert taken(model, "padding") == 1
