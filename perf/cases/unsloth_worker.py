"""Unsloth's DPO with LoRA, a step for each line of input. It rewrites its libraries, so it has a process of its own."""

import json
import sys

import unsloth  # isort: skip  (It must come before transformers.)
import torch
import trl_runs


def main(folder: str, length: int) -> None:
    model, _ = unsloth.FastLanguageModel.from_pretrained(
        folder, max_seq_length=length, dtype=torch.bfloat16, load_in_4bit=False
    )
    model = unsloth.FastLanguageModel.get_peft_model(
        model, r=trl_runs.RANK, lora_alpha=8, target_modules=trl_runs.PROJECTIONS
    )
    steps = trl_runs.Steps(
        trl_runs.trainer("DPO", model, length, lora=False, settings={"gradient_accumulation_steps": 1})
    )
    for _ in sys.stdin:
        norms = steps()
        torch.cuda.synchronize()
        print("\nstep", json.dumps(len(norms)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
