"""Runs the tasks on a stock model and its patched twin."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ... import patch
from ..inventory import own_memory
from ..timing import Timing, time_rivals
from . import BenchError
from .tasks import Sizes, SpecialTokens, Task

MIN_LENGTH = 16
HOST_SIZES = Sizes(batch_size=2, length=128, new_tokens=16)
ACCELERATOR_SIZES = [Sizes(*shape, 64) for shape in ((8, 2048), (8, 1024), (4, 1024), (2, 1024), (2, 512), (2, 128))]
# About how many values a decoder layer saves for backward, per token and unit of width.
SAVED_PER_WIDTH = 40
TIMED_SECONDS, MIN_ROUNDS, MAX_ROUNDS = 10.0, 8, 20


def default_sizes(model: Any, device: torch.device) -> Sizes:
    """The largest usual sizes that leave half of an accelerator's memory free."""
    memory = own_memory(device)
    if memory is None:
        return HOST_SIZES
    config = model.config.get_text_config()
    width = model.get_input_embeddings().weight.shape[1]
    per_token = SAVED_PER_WIDTH * width * getattr(config, "num_hidden_layers", 32) * model.dtype.itemsize
    room = memory[0] / 2 - model.get_memory_footprint()  # The gradients are as large as the weights.
    fitting = (sizes for sizes in ACCELERATOR_SIZES if 2 * sizes.batch_size * sizes.length * per_token <= room)
    return next(fitting, ACCELERATOR_SIZES[-1])


def fitted_sizes(asked: dict[str, int | None], defaults: Sizes, text_tokens: int, positions: int | None) -> Sizes:
    """What the user asked for must fit the text and the model; what was left open shrinks to fit."""
    limits = {f"the text has {text_tokens:,} tokens": text_tokens}
    if positions:
        limits[f"the model has {positions:,} positions"] = positions
    length = asked["length"] or max(min(defaults.length, *limits.values()), MIN_LENGTH)
    for words, limit in limits.items():
        if limit < length:
            raise BenchError(f"{words}, but {'--length is' if asked['length'] else 'the bench needs'} {length:,}")
    new_tokens = asked["new_tokens"] or min(defaults.new_tokens, length // 2)
    sizes = Sizes(asked["batch_size"] or defaults.batch_size, length, new_tokens)
    if positions and sizes.prompt_length + new_tokens > positions:
        raise BenchError(
            f"the model has {positions:,} positions, too few for prompts of {sizes.prompt_length:,} "
            f"and --new-tokens {new_tokens:,}"
        )
    return sizes


def patched_twin(stock: Any, keeps_its_head: bool = False) -> tuple[Any, Any]:
    """A patched copy on the same weights, so that both models fit wherever one does, and its report."""
    twin = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    report = patch(twin)
    if not keeps_its_head:  # The tasks' own heads read real tokens only.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "skip_padding=True")  # It is not the user who asks.
            of_base = patch(twin.base_model, skip_padding=True)
        report = of_base if twin.base_model is twin else report
    return twin, report


def special_tokens(tokenizer: Any, config: Any) -> SpecialTokens:
    bare, whole = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
    if getattr(config, "pad_token_id", None) is None:  # A decoder's classifier finds a row's end by this.
        config.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
    return SpecialTokens(whole[:start], whole[start + len(bare) :], config.pad_token_id)


@torch.no_grad()
def settle(model: Any, tokens: torch.Tensor) -> None:
    """One short forward whose result is dropped.

    In a process's first threaded call of a function such as cos, MKL can compute one thread's share to only half
    the digits. That error would be stock's, and would be reported as the patch's.
    """
    cache = {"use_cache": False} if getattr(model.config.get_text_config(), "use_cache", False) else {}
    model.base_model(input_ids=tokens[None, :MIN_LENGTH].to(model.device), **cache)


def error_limit(quantity: str, dtype: torch.dtype) -> float:
    """Results agree when half of the dtype's digits do. Gradients have been through the model twice."""
    return torch.finfo(dtype).eps ** 0.5 * (2 if quantity == "gradients" else 1)


def measure(
    task: Task, stock: Any, patched: Any, rounds: int | None, progress: Callable[[str], None]
) -> dict[str, Any]:
    """One task's agreement, speed and memory."""
    first_results, agreement = [], {}

    def compare(name: str, result: Any) -> None:
        first_results.append(result)
        if name == "patched":
            agreement.update(task.compare((stock, patched), first_results))
            first_results.clear()

    progress("warming up, comparing results and measuring memory")
    timings = time_rivals(
        {"stock": functools.partial(task.run, stock), "patched": functools.partial(task.run, patched)},
        stock.device,
        seconds=TIMED_SECONDS,
        min_rounds=rounds or MIN_ROUNDS,
        max_rounds=rounds or MAX_ROUNDS,
        inspect=compare,
        progress=lambda done, total: progress(f"round {done + 1} of {total}") if done < total else None,
    )
    limits = {quantity: error_limit(quantity, stock.dtype) for quantity in agreement["errors"]}
    agrees = all(error is not None and error <= limits[quantity] for quantity, error in agreement["errors"].items())
    return {
        "tokens": task.tokens,
        "padding": task.padding,
        "agreement": {"agrees": agrees, **agreement, "limits": limits},
        "speedup": timings["stock"].median / timings["patched"].median,
        **{name: _figures(timing, task.tokens) for name, timing in timings.items()},
    }


def _figures(timing: Timing, tokens: int) -> dict[str, Any]:
    return {
        "seconds": timing.median,
        "tokens_per_second": tokens / timing.median,
        "peak_memory": timing.peak_memory,
        "samples": timing.samples,
    }
