"""A whole optimizer step of TRL's trainers, on new data each time: one line of ours against stock and the peers."""

import copy
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from optimum import attune

from . import trl_runs
from .base import MODEL_ROUNDS, Call, Case, Disagreement, Rival, Unavailable, require_close
from .families import ORDINARY
from .models import LARGE, Size, llama

UNSLOTH_PATH = "ATTUNE_UNSLOTH_PATH"  # a folder with Unsloth and the versions of TRL and datasets that it needs


def _require(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise Unavailable(f"{missing[0]} is not installed")


def _model(kind: str, size: Size, device: torch.device, bits: int | None) -> Any:
    model = llama("SequenceClassification" if kind == "Reward" else "CausalLM", size, device)
    if bits is None:
        return model
    _require("bitsandbytes")
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=size.dtype)
    state = model.state_dict()
    return type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=state,
        quantization_config=config,
        dtype=size.dtype,
        device_map={"": device},
    )


def _trainer(kind: str, lora: bool, bits: int | None, size: Size, device: torch.device, **settings: Any) -> Any:
    _require("trl", "peft")
    model = _model(kind, size, device, bits)
    others = {"ref_model": copy.deepcopy(model)} if kind == "DPO" and not lora else {}
    return trl_runs.trainer(kind, model, size.length, lora, settings, **others)


def _patched(make: Callable[..., Any], **options: bool) -> Call:
    trainer = make()
    try:
        attune.patch(trainer, **options)
    except TypeError as error:
        raise Unavailable("this revision's patch takes no trainer") from error
    return trl_runs.Steps(trainer)


def _liger(make: Callable[..., Any]) -> Call:
    """It rewrites transformers' module, which must hold during its own steps and no other rival's."""
    _require("liger_kernel")
    from transformers.models.llama import modeling_llama

    names = vars(modeling_llama)
    with mock.patch.dict(names):
        steps, rewritten = trl_runs.Steps(make(use_liger_kernel=True)), dict(names)

    def call() -> Any:
        with mock.patch.dict(names, rewritten):
            result = steps()
            rewritten.update(names)
        return result

    return call


def _unsloth(size: Size, device: torch.device) -> Call:
    if not (path := os.environ.get(UNSLOTH_PATH)):
        raise Unavailable(f"{UNSLOTH_PATH} is not set")
    folder = tempfile.TemporaryDirectory()
    llama("CausalLM", size, device).save_pretrained(folder.name)
    trl_runs.tokenizer().save_pretrained(folder.name)
    variables = {
        "PYTHONPATH": os.pathsep.join([path, *sys.path[1:]]),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    worker = subprocess.Popen(
        [sys.executable, str(Path(__file__).with_name("unsloth_worker.py")), folder.name, str(size.length)],
        cwd=folder.name, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
    )  # fmt: skip

    def call(folder: object = folder) -> int:
        print(file=worker.stdin, flush=True)
        for line in worker.stdout or ():
            if line.startswith("step "):
                return int(line.split()[1])
        raise RuntimeError("Unsloth's process has ended")

    return call


def optimizer_step(kind: str, lora: bool, bits: int | None, size: Size, device: torch.device) -> dict[str, Rival]:
    make, first = partial(_trainer, kind, lora, bits, size, device), []

    def verify(norms: Any) -> dict[str, Any]:
        """Each parameter's gradient norm in the first step, against the first rival's. Unsloth draws other adapters."""
        first.append(norms)
        if isinstance(norms, int):
            if norms != len(first[0]):
                raise Disagreement(f"it trains {norms} tensors, not {len(first[0])}")
            return {"memory": "that of another process is not measured"}
        # GRPO's rivals draw other completions.
        return require_close([torch.stack(norms)], [torch.stack(first[0])], 0.3 if kind == "GRPO" else 0.1)

    ways: dict[str, Callable[[], Call]] = {"stock": lambda: trl_runs.Steps(make()), "patched": partial(_patched, make)}
    if kind in ("SFT", "DPO"):  # Liger fails under Reward, and is slower than stock under GRPO.
        ways["Liger"] = partial(_liger, make)
    if kind == "Reward":
        ways["patched, graph_layers"] = partial(_patched, make, graph_layers=True)
    if lora and kind != "GRPO":
        ways[ORDINARY] = partial(_patched, make, graph_layers=False)
    if kind == "DPO" and lora:
        ways["Unsloth"] = partial(_unsloth, size, device)
    return {name: Rival("ours" if "patched" in name else "peer", way, verify) for name, way in ways.items()}


_STEPS = {
    "SFT": ("SFT", False, None),
    "SFT, LoRA": ("SFT", True, None),
    "SFT, LoRA on 4 bits": ("SFT", True, 4),
    "DPO": ("DPO", False, None),
    "DPO, LoRA": ("DPO", True, None),
    "Reward": ("Reward", False, None),
    "GRPO": ("GRPO", False, None),
    "GRPO, LoRA": ("GRPO", True, None),
}


def _timing(kind: str, lora: bool, bits: int | None) -> dict[str, int]:
    """Where steps are replayed, each new size of batch is recorded first."""
    warm_ups = 6 if kind == "GRPO" else 24 if lora or kind == "Reward" else 0
    return {"min_rounds": MODEL_ROUNDS, "max_rounds": MODEL_ROUNDS, "warm_ups": warm_ups}


CASES = tuple(
    Case(
        "model",
        f"trainer {name} Llama-{LARGE.layers}x{LARGE.hidden} B{trl_runs.BATCH}",
        "cuda",
        partial(optimizer_step, *step, LARGE),
        timing=_timing(*step),
    )
    for name, step in _STEPS.items()
)
