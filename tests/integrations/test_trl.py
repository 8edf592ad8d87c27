"""Each of TRL's trainers gives stock's update and logs, by either route, on the distinct real tokens."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

from optimum import attune
from optimum.attune.patches.padding import forward, reasons
from optimum.attune.runtime.packing import Packing
from tests.patches.tiny import relative_error

trl = pytest.importorskip("trl")
from tests.integrations.trainers import KINDS, build, update, weights  # noqa: E402

STEPS = 4  # By evidence, the third is the first to skip.


@contextlib.contextmanager
def packed_calls():
    """For each, the tokens that the layers got, and the distinct prefixes that the batch has."""
    calls, run_packed = [], forward.run_packed

    def spy(inner, base, inputs, batch, *others):
        rows = [
            [(at, it) for at, it in enumerate(row) if real[at]]
            for row, real in zip(inputs["input_ids"].tolist(), batch.kept, strict=True)
        ]
        with mock.patch.object(Packing, "__init__", autospec=True, side_effect=Packing.__init__) as made:
            outputs = run_packed(inner, base, inputs, batch, *others)
        distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        calls.append((made.call_args.args[-1], distinct, sum(map(len, rows))))
        return outputs

    with mock.patch.object(forward, "run_packed", spy):
        yield calls


def logs(trainer, route):
    times = ("runtime", "second", "time", *["flos"] * (route == "model"))  # TRL pads further for sdpa on a GPU.
    history = trainer.state.log_history
    history[0].pop("rewards/accuracies" if trainer.model.device.type == "cuda" else "", None)  # All are ties at first.
    return [{name: it for name, it in log.items() if not any(map(name.__contains__, times))} for log in history]


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_update_is_stocks_on_distinct_real_tokens(kind, lora, folder, tmp_path, monkeypatch):
    expected = update(stock := build(kind, folder, tmp_path, lora=lora, steps=STEPS))
    assert expected.any()
    for route in ("trainer", "model"):
        if route == "model":
            monkeypatch.setattr("optimum.attune.backends.devices.packing_cost", lambda tokens: 0)
        with packed_calls() as calls:
            found = update(trainer := build(kind, folder, tmp_path, route, lora, STEPS))
        assert relative_error(found, expected) < 2e-4
        assert logs(trainer, route) == [pytest.approx(log, rel=2e-3, abs=1e-4) for log in logs(stock, route)]
        assert len(calls) >= (STEPS if route == "trainer" else 2)
        # Sharing under a sixteenth of the tokens is not worth its copies.
        assert all(
            given == distinct or (given == real and 16 * distinct > 15 * real) for given, distinct, real in calls
        )
        assert kind in ("SFT", "KTO") or any(given < real for given, _, real in calls)
        if route == "trainer" and kind != "Reward":
            assert attune.stats(trainer).paths["loss"].taken >= STEPS


@pytest.mark.parametrize(
    ("kind", "lora"), [("SFT", False), ("DPO", True), ("KTO", False), ("Reward", True), ("GRPO", True), ("RLOO", False)]
)
@pytest.mark.parametrize("route", ["trainer", "model"])
def test_a_resumed_run_equals_the_whole_one(kind, lora, route, folder, tmp_path):
    (whole := build(kind, folder, tmp_path, route, lora, save_strategy="steps", save_steps=1)).train()
    (resumed := build(kind, folder, tmp_path / "resumed", route, lora)).train(str(tmp_path / "checkpoint-1"))
    assert relative_error(weights(resumed), weights(whole)) < 1e-5


def test_the_reference_model_is_patched_and_unpatch_undoes_everything(folder, tmp_path):
    stock, trainer = (build("DPO", folder, tmp_path, route, bf16=True) for route in (None, "trainer"))
    report = attune.patch(trainer)
    assert {it.path for it in report.entries if it.patch == "loss" and it.applied} == {"model", "ref_model"}
    assert relative_error(update(trainer), update(stock)) < 0.1
    assert (
        attune.stats(trainer.ref_model).paths["loss"].taken
        == attune.stats(trainer.ref_model).paths["prefixes"].taken
        == 2
    )
    attune.unpatch(trainer)
    for ours, theirs in ((trainer.model, stock.model), (trainer.ref_model, stock.ref_model), (trainer, stock)):
        assert vars(ours).keys() == vars(theirs).keys()
    trainer.train()
    assert not any(path.taken for path in attune.stats(trainer).paths.values())


def test_a_step_examines_the_model_no_more_after_the_first(folder, tmp_path):
    """TRL switches adapters and checkpointing off and on around each pass of its reference."""
    trainer = build("DPO", folder, tmp_path, "trainer", lora=True, steps=5)
    with mock.patch.object(reasons, "mixing_reason", side_effect=reasons.mixing_reason) as examined:
        trainer.train()
    assert examined.call_count <= 3


def test_a_version_that_is_not_understood_works_and_is_reported(folder, tmp_path, monkeypatch):
    stock, trainer = (build("SFT", folder, tmp_path, steps=STEPS) for _ in range(2))
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    assert "TRL 9.0.0 is not understood" in str(attune.patch(trainer))
    assert relative_error(update(trainer), update(stock)) < 2e-4
    paths = attune.stats(trainer).paths
    assert (paths["loss"].taken, paths["padding"].taken) == (0, STEPS - 2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", {"use_weighting": True}),
        ("SFT", {"label_smoothing_factor": 0.1}),
        ("SFT", {"padding_free": True, "max_length": None}),
    ],
)
def test_other_settings_give_stocks_update(kind, settings, folder, tmp_path):
    stock, trainer = (build(kind, folder, tmp_path, route, **settings) for route in (None, "trainer"))
    assert relative_error(update(trainer), update(stock)) < 2e-4


def test_a_copy_scores_with_its_own_weights_and_a_batch_may_have_no_label(folder, tmp_path):
    model = copy.deepcopy(build("SFT", folder, tmp_path, "trainer").model)
    torch.nn.init.zeros_(model.lm_head.weight)
    ids = torch.tensor([[3, 4, 5]], device=model.device)
    assert model(input_ids=ids, labels=ids, fused_lm_head=True).loss.item() == pytest.approx(5.549, abs=1e-3)
    model(input_ids=ids, labels=torch.full_like(ids, -100), fused_lm_head=True).loss.backward()
    assert not model.lm_head.weight.grad.any()
