"""One process's validation: the matrix, and then stock against patched."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any

import torch
import transformers
from torch import Tensor

from ...backends import devices, registry
from ...backends.base import BackendError
from ..environment import describe, versions
from ..inventory import own_memory, usual_dtype
from ..matrix import FAILED, PASSED, UNSUPPORTED, Cell, MatrixRun, stored_matrix
from ..model_bench import measure
from ..model_bench.tasks import Generation, RewardPair, Sizes, relative_error
from ..results import BENCH_FORMAT, BENCH_VERSION
from .models import CONFIGS, model_results
from .operations import cases, operation_results

AUTOMATIC = "automatic"
LIMITS = {"float32": 1e-4, "bfloat16": 2 * torch.finfo(torch.bfloat16).eps}
# The timed Llama's width, its layers, and the work.
_ON_A_CARD, _ON_THE_HOST = (2048, 8, Sizes(8, 1024, 64)), (512, 4, measure.HOST_SIZES)
_SIMULATED = 128, 2, Sizes(2, 32, 4)

Check = Callable[[], Cell]


def validate(device: torch.device, progress: Callable[[str], None]) -> Iterator[list[dict[str, Any]]]:
    """The file's parts so far, before each check and at the end, so that a crash loses only what follows it."""
    facts = {**describe(device), "versions": versions(), "time": datetime.now(timezone.utc).isoformat("T", "seconds")}
    run = MatrixRun(
        device.type,
        simulated=facts["hardware"].startswith("simulated"),
        mode=("lazy" if devices.defers_work(device) else "eager") if device.type == "hpu" else None,
        hardware=facts["hardware"],
        versions={name: it for name, it in facts["versions"].items() if it},
        time=facts["time"],
    )
    bench = _Bench(device, run)
    checks = {**dict(_comparisons(device)), **bench.checks()}
    cells = list(checks)

    def parts() -> list[dict[str, Any]]:
        matrix = stored_matrix(dataclasses.replace(run, cells=tuple(cells)))
        return [matrix] if run.simulated or not bench.tasks else [matrix, bench.stored(facts)]  # Its time is no card's.

    for at, (cell, check) in enumerate(checks.items()):
        yield parts()
        progress(f"{run.name}, {at + 1} of {len(cells)}: {cell.subject}, {cell.feature}, {cell.dtype}")
        try:
            cells[at] = check()
        except Exception as error:  # Whatever a device raises is the finding.
            is_refusal = isinstance(error, BackendError) and "check raised" not in str(error)
            reason = str(error).partition(" call: ")[2] if is_refusal else f"{type(error).__name__}: {error}"
            cells[at] = cell._replace(outcome=UNSUPPORTED if is_refusal else FAILED, reason=reason[:300])
    yield parts()


def _comparisons(device: torch.device) -> Iterator[tuple[Cell, Check]]:
    """A backend that bears the device's name is asked by name, so that no other hides its refusal."""
    own = registry.all_backends().get(device.type)
    for (operation, feature), case in cases().items():
        backend = device.type if hasattr(own, operation) else None
        for dtype in LIMITS if backend or own is None else ():
            cell = Cell(operation, backend or AUTOMATIC, dtype, feature)
            yield (
                cell,
                functools.partial(_compared, cell, operation_results, case, getattr(torch, dtype), device, backend),
            )
    for name in CONFIGS:
        for feature in ("training", "generation"):
            cell = Cell(name, AUTOMATIC, "float32", feature)
            yield cell, functools.partial(_compared, cell, model_results, name, feature, device)


def _compared(cell: Cell, compute: Callable[..., tuple[list[Tensor], list[Tensor]]], *arguments: Any) -> Cell:
    errors = [relative_error([pair]) for pair in zip(*compute(*arguments), strict=True)]
    if None in errors:
        return cell._replace(outcome=FAILED, reason="a result is not finite")
    worst, limit = max(it or 0.0 for it in errors), LIMITS[cell.dtype]
    return cell._replace(outcome=PASSED if worst <= limit else FAILED, reason=f"error {worst:.1e}, limit {limit:.1e}")


class _Bench:
    """`bench`'s two tasks, on a Llama with random weights."""

    def __init__(self, device: torch.device, run: MatrixRun) -> None:
        real = _ON_THE_HOST if own_memory(device) is None else _ON_A_CARD
        self.width, self.layers, self.sizes = _SIMULATED if run.simulated else real
        self.device, self.mode, self.rounds = device, run.mode, 1 if run.simulated else None
        self.dtype = str(usual_dtype(device)).removeprefix("torch.")
        self.tasks: dict[str, Any] = {}

    @functools.cached_property
    def _models(self) -> tuple[Any, Any]:
        torch.manual_seed(0)
        heads = self.width // 64
        config = transformers.LlamaConfig(
            vocab_size=16 * self.width, hidden_size=self.width, intermediate_size=4 * self.width,
            num_hidden_layers=self.layers, num_attention_heads=heads, num_key_value_heads=heads // 2,
            pad_token_id=0, eos_token_id=None,
        )  # fmt: skip
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype).to(self.device).eval()
        return stock, measure.patched_twin(stock)[0]

    def checks(self) -> dict[Cell, Check]:
        cells = {Cell("Llama against stock", AUTOMATIC, self.dtype, it.name): it for it in (RewardPair, Generation)}
        return {cell: functools.partial(self._measured, cell, kind) for cell, kind in cells.items()}

    def _measured(self, cell: Cell, kind: Any) -> Cell:
        stock, patched = self._models
        tokens = torch.randint(3, stock.config.vocab_size, (4 * self.sizes.length,))
        measure.settle(stock, tokens)
        task = measure.measure(kind(tokens, self.sizes, self.device), stock, patched, self.rounds, lambda step: None)
        self.tasks[kind.name] = task
        errors = (
            f"{name} {'not finite' if it is None else f'{it:.1e}'}" for name, it in task["agreement"]["errors"].items()
        )
        return cell._replace(
            outcome=PASSED if task["agreement"]["agrees"] else FAILED, reason=f"error: {', '.join(errors)}"
        )

    def stored(self, facts: dict[str, Any]) -> dict[str, Any]:
        name = " ".join(filter(None, (f"random Llama {self.layers}x{self.width}", self.mode)))
        model = {"model": name, "parameters": self._models[0].num_parameters(), "dtype": self.dtype}
        return {
            "format": BENCH_FORMAT,
            "version": BENCH_VERSION,
            **model,
            **facts,
            **self.sizes._asdict(),
            "tasks": self.tasks,
        }
