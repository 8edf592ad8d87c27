"""`optimum-cli attune bench MODEL`: a language model, encoder or classifier on real text, stock against patched."""

import functools
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any

import torch
import transformers
from rich.console import Group
from rich.text import Text

from ..backends import registry
from ..benchmarking.environment import describe, versions
from ..benchmarking.inventory import absence, present_devices, usual_dtype
from ..benchmarking.model_bench import BenchError, checkpoint, measure, text
from ..benchmarking.model_bench.tasks import Generation, Inference, RewardPair, Sizes, Task, Training
from ..benchmarking.results import BENCH_FORMAT, BENCH_VERSION, parse_commit
from . import UsageError, print_json
from ._console import device_words, section, size, table

FORMAT, VERSION = BENCH_FORMAT, BENCH_VERSION
DTYPES = ("float32", "bfloat16", "float16")
DISAGREES = 1


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or a folder")
    add("--text", metavar="FILE", help=f"a text file to measure on (default: {text.DEFAULT_NAME})")
    add("--device", help="such as cpu or cuda:1 (default: the best one present)")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, else half precision")
    add("--batch-size", metavar="N", type=_between(1, 4096), help="rows in a batch (default: by device)")
    add("--length", metavar="N", type=_between(measure.MIN_LENGTH, 2**20), help="tokens in the longest row")
    add("--new-tokens", metavar="N", type=_between(1, 2**16), help="tokens to generate for each prompt")
    add("--rounds", metavar="N", type=_between(1, 1000), help="timed rounds (default: ten seconds' worth, 8 to 20)")
    add(
        "--commit", type=_commit, help="your code's, for the dashboard: as git log -1 --format='%%H %%cI %%s' prints it"
    )
    add("--json", action="store_true", help="print JSON instead of text")


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if not word.isdecimal() or not low <= int(word) <= high:
            raise ArgumentTypeError(f"must be a whole number from {low} to {high}, got {word!r}")
        return int(word)

    return parse


def _commit(line: str) -> dict[str, Any]:
    try:
        return parse_commit(line)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def run(args: Namespace) -> int:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        result, report = _bench(args, _Progress())
    except BenchError as error:
        raise UsageError(error) from error
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UsageError("out of memory; try a smaller --batch-size, --length or model") from error
    if args.json:
        print_json(FORMAT, VERSION, result)
    else:
        _show(result, report)
    return 0 if all(task["agreement"]["agrees"] for task in result["tasks"].values()) else DISAGREES


class _Progress:
    """One line a step on standard error. A spinner's thread would disturb the timing."""

    def __init__(self) -> None:
        self.start = time.monotonic()

    def __call__(self, *step: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s]", *step, file=sys.stderr, flush=True)


def _device(name: str | None) -> torch.device:
    for device in present_devices():
        if name in (None, device.type, str(device)):
            return device
    raise UsageError(f"--device: {absence(str(name))}")


def _bench(args: Namespace, progress: _Progress) -> tuple[dict[str, Any], str]:
    requested_backend = registry.requested_name()
    device = _device(args.device)
    dtype = getattr(torch, args.dtype) if args.dtype else usual_dtype(device)
    words = text.default_text() if args.text is None else text.read_text(args.text)
    config = checkpoint.load_config(args.model)

    kind = checkpoint.kind_of(config) or checkpoint.CAUSAL
    asked = {name: getattr(args, name) for name in Sizes._fields}
    if args.new_tokens and kind is not checkpoint.CAUSAL:
        progress(f"--new-tokens is not used: this {kind.name} generates nothing")
        asked["new_tokens"] = None

    progress(f"loading {args.model}")
    tokenizer = checkpoint.load_tokenizer(args.model)
    tokens = torch.tensor(tokenizer(words, add_special_tokens=False)["input_ids"])
    stock = checkpoint.load_model(args.model, config, dtype).to(device)
    sizes = measure.fitted_sizes(
        asked,
        measure.default_sizes(stock, device),
        text_tokens=len(tokens),
        positions=checkpoint.positions_of(stock),
    )
    if tokens.max() >= (vocabulary := len(stock.get_input_embeddings().weight)):
        raise UsageError(f"the tokenizer of {args.model} gives ids past the model's vocabulary of {vocabulary:,}")
    work: list[Task]
    if kind is checkpoint.CAUSAL:
        work = [RewardPair(tokens, sizes, device), Generation(tokens, sizes, device)]
    else:
        special = measure.special_tokens(tokenizer, stock.config.get_text_config())
        work = [task(tokens, sizes, device, special) for task in (Training, Inference)]
    patched, report = measure.patched_twin(stock, keeps_its_head=kind not in (checkpoint.CAUSAL, checkpoint.ENCODER))
    measure.settle(stock, tokens)

    tasks = {}
    for task in work:
        task_progress = functools.partial(progress, f"{task.name.replace('_', ' ')}:")
        tasks[task.name] = measure.measure(task, stock, patched, args.rounds, task_progress)
    progress("done\n")
    result = {
        "model": args.model,
        "model_type": config.model_type,
        "kind": kind.name,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **(args.commit or {}),
        "parameters": stock.num_parameters(),
        "dtype": str(dtype).removeprefix("torch."),
        "stock_attention": stock.config._attn_implementation,
        "requested_backend": requested_backend,
        "text": args.text or text.DEFAULT_NAME,
        **describe(device),
        "versions": versions(),
        **sizes._asdict(),
        "prompt_length": sizes.prompt_length,
        **({} if kind is checkpoint.CAUSAL else {"new_tokens": None, "prompt_length": None}),
        "report": report.to_dict(),
        "tasks": tasks,
    }
    return result, str(report)


def _show(result: dict[str, Any], report: str) -> None:
    setting = table("", "")
    setting.add_row("device", f"{result['device']}: {device_words(result)}")
    setting.add_row(
        "stock", f"transformers {result['versions']['transformers']}, {result['stock_attention']} attention"
    )
    setting.add_row("text", result["text"])
    millions = result["parameters"] / 1e6
    section(result["model"], f"{result['model_type']}, {millions:,.1f}M parameters, {result['dtype']}", setting)
    section("Patch report", "", report.rstrip())

    for name, task in result["tasks"].items():
        section(name.replace("_", " ").capitalize(), _work(name, task, result), _figures(task), _agreement(task))


def _work(name: str, task: dict[str, Any], result: dict[str, Any]) -> str:
    rows = result["batch_size"]
    if name == Generation.name:
        return f"{rows} x {result['new_tokens']:,} greedy tokens, after prompts of up to {result['prompt_length']:,}"
    forwards = "two forwards" if name == RewardPair.name else "one forward"
    batch = f"{rows} x {result['length']:,} tokens, {task['padding']:.0%} padding"
    return f"{forwards} of {batch}" + ", and one backward" * (name != Inference.name)


def _figures(task: dict[str, Any]) -> Group:
    figures = table("", "tokens/s", "time", "peak memory", numeric=True)
    stock, patched = task["stock"], task["patched"]
    for name in ("stock", "patched"):
        side = task[name]
        duration = f"{side['seconds']:.2f} s" if stock["seconds"] >= 1 else f"{side['seconds'] * 1e3:.1f} ms"
        figures.add_row(name, f"{side['tokens_per_second']:,.1f}", duration, size(side["peak_memory"]))

    ratios = [a / b for a, b in zip(stock["samples"], patched["samples"], strict=True)]
    colour = "green" if min(ratios) > 1 else "red" if max(ratios) < 1 else ""
    speed = Text.assemble(
        "speed      ",
        (f"{task['speedup']:.2f}x stock", f"bold {colour}"),
        (f"  ({min(ratios):.2f} to {max(ratios):.2f} over {len(ratios)} round{'s' * (len(ratios) > 1)})", "dim"),
        "" if colour else "  within noise; more --rounds will tell",
    )
    return Group(figures, "", speed)


def _agreement(task: dict[str, Any]) -> Text:
    agreement = task["agreement"]
    errors = []
    for quantity, error in agreement["errors"].items():
        limit = agreement["limits"][quantity]
        words = "not finite" if error is None else f"{error:.1e}" + f" > {limit:.1e}" * (error > limit)
        errors.append(f"{quantity.replace('_', ' ')} {words}")
    tokens = f"{agreement['equal_tokens']} of {task['tokens']} tokens equal; " if "equal_tokens" in agreement else ""
    return Text.assemble(
        "results    ",
        ("agree", "bold green") if agreement["agrees"] else ("DIFFER", "bold red"),
        (f"  ({tokens}relative error: {', '.join(errors)})", "dim"),
    )
