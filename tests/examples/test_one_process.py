"""Each example as `python examples/NAME.py` runs it."""

import pytest
import torch

from .cases import CASES, assert_resumes, assert_same_gradients, assert_stock_loads, each, resuming
from .running import EXAMPLES, run
from .saved_models import save_model

HAS_STOCK = [name for name in CASES if name != "rwkv6"]


def test_every_example_has_a_case():
    scripts = {path.stem for path in EXAMPLES.glob("*.py") if "__main__" in path.read_text(encoding="utf-8")}
    assert scripts == {case.script for case in CASES.values()}


@each(HAS_STOCK)
def test_the_patched_run_follows_stock(alone, name):
    assert alone(name, stock=True)["calls"] == {}
    assert_same_gradients(alone(name), alone(name, stock=True))


@each(CASES)
def test_it_goes_through_the_patch(alone, name):
    assert set(CASES[name].parts.split()) <= set(alone(name)["calls"])


@each(["trl-dpo"])
def test_the_reference_model_is_patched_too(alone, name):
    # The policy runs forward and is recomputed, as in SFT. The reference runs once.
    assert 2 * alone(name)["calls"]["attention"] == 3 * alone("trl-sft")["calls"]["attention"]


@pytest.mark.gpu
@each(["reward", "trl-sft", "fsdp2"])
def test_the_layers_are_fused(alone, name):
    assert "fuse_layers" in alone(name)["calls"]


@each(["reward", "rwkv4", "rwkv6", "trl-reward", "trl-sft", "trl-dpo", "fsdp2"])
def test_a_resumed_run_equals_the_whole_one(alone, arguments, name, device, tmp_path):
    whole = alone(name)
    assert_resumes(run(*arguments(name, tmp_path), *resuming(whole["output"])), whole, device)


@each(["reward-bert"])
def test_a_resumed_run_draws_the_same_dropout(name, device, tmp_path):
    model = save_model(tmp_path / "model", "bert", hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    whole = run(CASES[name].script, model, tmp_path / "whole")
    assert_resumes(run(CASES[name].script, model, tmp_path / "resumed", *resuming(whole["output"])), whole, device)


@each(HAS_STOCK)
def test_what_it_saves_loads_in_stock_transformers(alone, saved, name):
    assert_stock_loads(name, alone(name), alone(name, stock=True), saved(CASES[name].model_type))


@each(["rwkv4", "rwkv6"])
def test_tuning_the_state_lowers_the_loss(arguments, name, tmp_path, capsys):
    run(*arguments(name, tmp_path), "--max_length", 24, batch=16)  # Every step has all the rows.
    losses = torch.tensor([float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()])
    assert len(losses) > 1
    assert (losses.diff() < 0).all()
