"""The runs that are tested, and how two of them are compared."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.patches.tiny import relative_error

from .running import SAVED_STEP, STEPS


class Case(NamedTuple):
    script: str
    model_type: str
    parts: str  # of the patch, that must run
    flags: str = ""


_PACKING = "--packing --max_length 128 --dataloader_drop_last"
# Gemma and BERT have constant buffers, and Apertus has some in its state dict. TRL checkpoints activations by default.
CASES = {
    "reward": Case("reward_ddp", "llama", "attention skip_padding"),
    "reward-gemma": Case("reward_ddp", "gemma", "attention skip_padding", "--no_lora"),
    "reward-bert": Case("reward_ddp", "bert", "attention skip_padding", "--no_lora"),
    "rwkv4": Case("rwkv_state", "rwkv", "wkv4", "--max_length 24"),
    "rwkv6": Case("rwkv_state", "rwkv6", "wkv6"),
    "trl-reward": Case("trl_reward", "llama", "attention skip_padding prefixes"),
    "trl-sft": Case("trl_sft", "llama", "attention skip_padding"),
    "trl-sft-packed": Case("trl_sft", "llama", "packed_attention", _PACKING),
    "trl-sft-padding-free": Case("trl_sft", "gemma2", "packed_attention", f"{_PACKING} --padding_free"),
    "trl-dpo": Case("trl_dpo", "gemma", "attention skip_padding prefixes"),
    "fsdp2-dpo": Case("trl_dpo", "llama", "skip_padding prefixes"),
    "fsdp2": Case("trainer_fsdp2", "gemma", "attention skip_padding fuse_loss"),
    "fsdp2-untied": Case("trainer_fsdp2", "llama", "skip_padding fuse_loss", "--gradient_checkpointing"),
    "fsdp2-apertus": Case("trainer_fsdp2", "apertus", "attention"),
}


def can_run(name):
    return find_spec("trl" if CASES[name].script.startswith("trl") else "peft") is not None


def each(names):
    marks = {name: pytest.mark.skipif(not can_run(name), reason="needs the examples extra") for name in names}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def resuming(output):
    return "--resume_from_checkpoint", f"{output}/checkpoint-{SAVED_STEP}"


def assert_same_gradients(ours, theirs):
    assert len(ours["gradients"]) == STEPS
    for actual, expected in zip(ours["gradients"], theirs["gradients"], strict=True):
        assert relative_error(actual, expected) < 1e-4


def assert_resumes(resumed, whole, device):
    """To the bit on a CPU. A GPU adds some gradients in no fixed order."""
    limit = 0.0 if device.type == "cpu" else 1e-4
    for actual, expected in zip(resumed["gradients"], whole["gradients"][SAVED_STEP:], strict=True):
        assert relative_error(actual, expected) <= limit
    ours, theirs = (load_file(next(Path(it["output"]).glob("*.safetensors"))) for it in (resumed, whole))
    assert ours.keys() == theirs.keys()
    assert relative_error(*(torch.cat([it[key].flatten() for key in ours]) for it in (ours, theirs))) <= limit


def assert_stock_loads(name, ours, theirs, untrained):
    """What two runs saved gives the same logits in stock transformers, and is no longer the model they began with."""
    (logits, hidden), (expected, _) = (_stock_outputs(name, untrained, it["output"]) for it in (ours, theirs))
    assert relative_error(logits, expected) < 1e-4
    before = transformers.AutoModel.from_pretrained(untrained)
    assert relative_error(hidden, before(_tokens(untrained)).last_hidden_state) > 1e-3


def _tokens(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(["Calm sea."], return_tensors="pt").input_ids


def _stock_outputs(name, untrained, output):
    folder, given = Path(output), {}
    if name.startswith("rwkv"):
        state = load_file(folder / "state.safetensors")
        folder, given = untrained, {"state": [state[key] for key in sorted(state)]}
    auto = transformers.AutoModelForSequenceClassification if "reward" in name else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    assert "attune" not in Path(folder, "config.json").read_text()
    with torch.no_grad():
        result = model(_tokens(folder), output_hidden_states=True, **given)
    return result.logits, result.hidden_states[-1]
