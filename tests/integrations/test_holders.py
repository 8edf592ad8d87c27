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


class WithZLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        return z_loss(None, None, self.model(input_ids, attention_mask, labels=labels))


def z_loss(module, arguments, outputs):
    return {"loss": outputs.loss + outputs.logits[:, 0].logsumexp(-1).square().mean()}


@pytest.mark.parametrize("reader", ["wrapper", "hook", "CPT"])
def test_code_around_the_model_keeps_its_logits(reader, tmp_path):
    losses = []
    for is_patched in (False, True):
        trainer = trainer_of(tmp_path)
        model = trainer.model
        if reader == "wrapper":
            model = WithZLoss(model)
        elif reader == "hook":
            model.register_forward_hook(z_loss)
        else:
            peft = pytest.importorskip("peft")
            prompt = {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]}
            model = peft.get_peft_model(model, peft.CPTConfig(task_type="CAUSAL_LM", **prompt))
        trainer = transformers.Trainer(model, trainer.args, train_dataset=trainer.train_dataset)
        if is_patched:
            attune.patch(trainer)
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_lora_needs_no_logits_either(tmp_path):
    peft, plain = pytest.importorskip("peft"), trainer_of(tmp_path)
    model = peft.get_peft_model(plain.model, peft.LoraConfig(task_type="CAUSAL_LM"))
    attune.patch(trainer := transformers.Trainer(model, plain.args, train_dataset=plain.train_dataset))
    trainer.train()
    assert taken(trainer, "loss") == 2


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
