"""TRL's examples under DeepSpeed's ZeRO-3, in two processes on CPUs. They run where DeepSpeed is installed."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from .cases import each
from .running import BATCH, STEPS

NAMES = ["trl-sft", "trl-dpo", "trl-reward"]
CONFIG = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},  # Even a tiny weight is sharded.
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_allow_untested_optimizer": True,
}
pytestmark = pytest.mark.skipif(
    find_spec("deepspeed") is None or torch.cuda.is_available(), reason="needs DeepSpeed, and no GPU"
)


@pytest.fixture(scope="module")
def first_rank(once, torchrun, arguments):
    def launch(folder):
        (config := folder / "zero3.json").write_text(json.dumps(CONFIG))
        flags = "--deepspeed", str(config), "--ddp_backend", "gloo", "--logging_steps", "1"
        jobs = {
            title: {"arguments": [*arguments(name, folder / title), *flags], "batch": BATCH // 2, "stock": stock}
            for name in NAMES
            for title, stock in ((name, False), (f"{name}-stock", True))
        }
        return torchrun(2, jobs, folder)[0]

    return once("zero-3", launch)


def losses(result):
    checkpoint = Path(result["output"], f"checkpoint-{STEPS}")
    assert len(list(checkpoint.glob("*/zero_pp_rank_*_model_states.pt"))) == 2  # Only stage 3 writes these.
    return [log["loss"] for log in json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]]


@each(NAMES)
def test_the_losses_are_stocks(first_rank, name):
    ours, theirs = first_rank[name], first_rank[f"{name}-stock"]
    assert len(losses(ours)) == STEPS
    assert losses(ours) == pytest.approx(losses(theirs), rel=1e-4)
    assert ours["calls"]["attention"]
    assert "attention" not in theirs["calls"]
