"""200 ragged steps under Trainer, stock and patched: `python -m perf.long_run [shape ...]` writes long_run.json."""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import triton

from optimum import attune

from .cases.families import HOST_BOUND, SHAPES, Shape, model_of, ragged_batches

STEPS, SETTLED = 200, 10
FILE = Path(__file__).with_suffix(".json")


class _Batches(torch.utils.data.IterableDataset):
    def __init__(self, shape: Shape, config: Any) -> None:
        self.shape, self.config = shape, config

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        """Low tokens are far more frequent, so that there is something to learn. A batch ends with its longest row."""
        for batch in ragged_batches(self.shape, self.config, torch.device("cpu")):
            real = batch["attention_mask"].bool()
            ids = torch.where(real, ((batch["input_ids"] / 30_005) ** 8 * 30_000).long() + 5, batch["input_ids"])
            labels = torch.where(batch["labels"] == -100, -100, ids)
            batch = {"input_ids": ids, "attention_mask": real.long(), "labels": labels}
            yield {name: it[:, : real.sum(1).max()] for name, it in batch.items()}


class _Meter(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.reserved: list[int] = []
        self.compiles: list[tuple[int, str]] = []  # the step and the kernel

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        self.reserved.append(torch.cuda.memory_reserved() // 2**20)

    def on_compile(self, fn: Any, **kwargs: Any) -> None:
        self.compiles.append((len(self.ends) + 1, fn.name))


def train(shape: Shape, is_patched: bool, seed: int = 42) -> dict[str, Any]:
    model, meter = model_of(shape, torch.device("cuda")).float(), _Meter()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, per_device_train_batch_size=1, max_steps=STEPS, learning_rate=1e-4, warmup_steps=SETTLED,
            bf16=True, logging_steps=SETTLED, save_strategy="no", report_to=[], seed=seed, disable_tqdm=True,
        )  # fmt: skip
        data = _Batches(shape, model.config)
        trainer = transformers.Trainer(model, settings, lambda it: it[0], data, callbacks=[meter])
        trainer.remove_callback(transformers.PrinterCallback)
        if is_patched:
            attune.patch(trainer)
        with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook", meter.on_compile):
            trainer.train()
    seconds = sorted(end - start for start, end in itertools.pairwise(meter.ends[SETTLED - 1 :]))
    return {
        "loss": [round(it["loss"], 4) for it in trainer.state.log_history if "loss" in it],
        "reserved_mib": meter.reserved[SETTLED - 1 :: SETTLED],
        "median_step_seconds": round(seconds[len(seconds) // 2], 4),
        "longest_step_seconds": round(seconds[-1], 4),
        "compiles_in_steps": [it for it in meter.compiles if it[0] > 1],
        "replayed_steps": attune.stats(model).paths["graphs"].taken,
        "other_steps": attune.stats(model).paths["graphs"].not_taken,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=HOST_BOUND, metavar="shape", help=f"of {', '.join(SHAPES)}")
    shapes, hardware = parser.parse_args().shapes, torch.cuda.get_device_name()
    stored = json.loads(FILE.read_text()) if FILE.exists() else {}
    runs = stored["runs"] if stored.get("hardware") == hardware else {}
    for name in shapes:
        runs[name] = {"patched": train(SHAPES[name], True), "stock": train(SHAPES[name], False)}
        if SHAPES[name].is_masked:
            runs[name]["stock, other dropout"] = train(SHAPES[name], False, seed=1)
    FILE.write_text(json.dumps({"version": 1, "hardware": hardware, "runs": runs}) + "\n")


if __name__ == "__main__":
    main()
