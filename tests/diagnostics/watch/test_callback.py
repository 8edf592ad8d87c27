import pytest
import torch
import transformers

from optimum import attune

from .models import Net, batch, copy_of, llama, origin, sgd, tokens

TRAP = ("model.embed_tokens", "div")


class Weights(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **others):
        self.last = copy_of(model.parameters())


def trainer(model, folder, callbacks, bad_row=None, loss=None, **arguments):
    rows = [tokens(bad=row == bad_row)[1] for row in range(8)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **{"use_cpu": model.device.type == "cpu", **arguments},
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks, compute_loss_func=loss)


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_trainer_stops_with_the_last_sound_weights(tmp_path, device, precision):
    model, weights = llama().to(device), Weights()
    attune.patch(model)
    options = {} if precision == "fp32" else {precision: True}
    with pytest.raises(attune.NonFiniteGradientError) as caught:
        trainer(model, tmp_path, [weights, attune.NanWatchCallback()], bad_row=4, **options).train()
    error = caught.value
    assert (error.step, origin(error.finding), error.path.parent) == (3, TRAP, tmp_path / "_nan-replays")
    assert all(map(torch.equal, model.parameters(), weights.last))
    assert not any([model._forward_hooks, model._forward_pre_hooks])

    other, dtypes = llama().to(device), []
    other.lm_head.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    assert attune.replay(other, error.path) == error.finding
    assert dtypes == [{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]] * 2


def test_a_trainer_s_own_loss_function(tmp_path):
    def loss(output, labels, num_items_in_batch):
        return (output.logits * 0).sqrt().mean()

    with pytest.raises(attune.NonFiniteGradientError) as caught:
        trainer(llama(), tmp_path, [attune.NanWatchCallback(tmp_path / "own")], loss=loss).train()
    assert (origin(caught.value.finding), caught.value.path.parent) == (("", "loss"), tmp_path / "own")


def test_a_sound_run_is_the_unwatched_one(tmp_path):
    models = []
    for callbacks in ([], [attune.NanWatchCallback()]):
        torch.manual_seed(0)
        models.append(llama())
        trainer(models[-1], tmp_path, callbacks).train()
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    assert not models[1]._forward_hooks


@pytest.mark.parametrize(
    ("name", "value", "cause"), [("deepspeed", "config.json", "DeepSpeed"), ("optim", "adalomo", "LOMO")]
)
def test_what_steps_during_backward_is_refused(tmp_path, name, value, cause):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    setattr(arguments, name, value)
    with pytest.raises(ValueError, match=cause):
        attune.NanWatchCallback().on_train_begin(arguments, None, None)


def test_accelerate_s_optimizer_brings_its_scaler(tmp_path, device):
    import accelerate

    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, cpu=device.type == "cpu")
    accelerator.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127)
    model = Net()
    model, optimizer = accelerator.prepare(model, sgd(model))

    def run():
        for strength in (3.0, 3.0, 100.0, 0.0):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch(strength, device)).sum())
                optimizer.step()
                optimizer.zero_grad()

    with pytest.raises(attune.NonFiniteGradientError) as caught, attune.NanWatch(model, optimizer, tmp_path):
        run()
    assert (caught.value.step, origin(caught.value.finding)) == (2, ("gate", "exp"))
    assert accelerator.optimizer_step_was_skipped
