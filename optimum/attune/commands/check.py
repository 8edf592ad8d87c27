"""`optimum-cli attune check MODEL`: why a model's backward pass fails."""

import sys
from argparse import ArgumentParser, Namespace

import torch
import transformers

from ..api import patch
from ..benchmarking.environment import versions
from ..benchmarking.inventory import usual_dtype
from ..benchmarking.model_bench import BenchError
from ..diagnostics import loading
from ..diagnostics.checking import Examination, examine
from ..diagnostics.finding import printable
from ..diagnostics.made_up import NeedsInputs
from ..diagnostics.probes import is_out_of_memory
from . import UsageError, print_json
from .bench import DTYPES, _device

FORMAT, VERSION = "attune-check", 1
HAS_FINDINGS = 1


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name on the Hugging Face Hub, or a folder")
    add("--patched", action="store_true", help="check the patched model instead of the stock one")
    add("--random-weights", action="store_true", help="read the configuration only, and initialise new weights")
    add("--device", help="such as cpu or cuda:1 (default: the best one present)")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU, else half precision")
    add("--json", action="store_true", help="print JSON instead of text")


def run(args: Namespace) -> int:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    device = _device(args.device)
    dtype = getattr(torch, args.dtype) if args.dtype else usual_dtype(device)
    torch.manual_seed(0)
    try:
        model = loading.load(args.model, dtype, with_weights=not args.random_weights).to(device)
        if args.patched:
            patch(model)
        examination = examine(model)
    except BenchError as error:
        raise UsageError(printable(str(error))) from error
    except NeedsInputs as error:
        raise UsageError(f"{printable(str(error))} to attune.check, in Python") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError("out of memory; try --dtype bfloat16, or another --device") from error
    setting = {
        "model": args.model,
        "model_class": type(model).__name__,
        "patched": args.patched,
        "random_weights": args.random_weights,
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
    }
    if args.json:
        findings = [finding.to_dict() for finding in examination.findings]
        print_json(
            FORMAT, VERSION, {**setting, "versions": versions(), "probes": examination.probes, "findings": findings}
        )
    else:
        _show(setting, examination)
    return HAS_FINDINGS if examination.findings else 0


def _show(setting: dict, examination: Examination) -> None:
    form = ("patched" if setting["patched"] else "stock") + ", random weights" * setting["random_weights"]
    print(printable(f"{setting['model']}: {setting['model_class']}, {form}, {setting['dtype']} on {setting['device']}"))
    print(f"tried: {'; '.join(examination.probes)}\n")
    for finding in examination.findings:
        print(finding, end="\n\n")
    count, repaired = len(examination.findings), sum(finding.patch_repairs for finding in examination.findings)
    print(f"{count} finding{'s' * (count > 1)}; attune.patch repairs {repaired}." if count else "No findings.")
