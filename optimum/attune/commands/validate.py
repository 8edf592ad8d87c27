"""`optimum-cli attune validate`: the installed package on this machine's device, as one file to send back."""

import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from ..benchmarking import validation
from ..benchmarking.matrix import FAILED, OUTCOMES, UNSUPPORTED, Cell, MatrixRun, is_matrix, parse_matrix, stored_matrix
from ..benchmarking.results import load_json
from ..benchmarking.validation.file import parts_of, save_validation
from . import UsageError
from ._console import section, table
from .bench import _device

FAILS = 1
MODES = {"eager": "0", "lazy": "1"}
MOST_SECONDS = 2 * 3600  # for each mode


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        metavar="FILE.json",
        type=Path,
        default=Path("attune-validation.json"),
        help="the file to write",
    )
    add("--device", help="such as hpu or cuda:1 (default: the best one present)")
    add("--mode", choices=MODES, help="on a Gaudi, only this mode (default: both)")


def run(args: Namespace) -> int:
    if args.output.is_dir() or args.output.suffix.lower() != ".json":
        raise UsageError(f"--output must name a .json file: {args.output}")
    device = _device(args.device)
    if args.mode and device.type != "hpu":
        raise UsageError(f"--mode is for a Gaudi, and the device is {device}")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    parts: list[dict[str, Any]] = []
    # A folder that cannot be written fails here, and not after the work.
    with tempfile.TemporaryDirectory(dir=args.output.parent) as folder:
        for mode in [args.mode] if args.mode or device.type != "hpu" else MODES:
            parts += _in_a_process(str(device), mode, Path(folder, f"{mode}.partial"))
            save_validation(parts, args.output)
    failures = [_show(parse_matrix(part)) for part in parts if is_matrix(part)]
    for bench in (part for part in parts if not is_matrix(part)):
        speeds = (f"{name.replace('_', ' ')}: {it['speedup']:.2f}x stock" for name, it in bench["tasks"].items())
        section(bench["model"], bench["dtype"], *speeds)
    print(f"wrote {args.output}")
    return FAILS if any(failures) else 0


def _in_a_process(device: str, mode: str | None, path: Path) -> list[dict[str, Any]]:
    """A Gaudi's mode is fixed on import, and a device's fault may end the process."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"PT_HPU_LAZY_MODE": MODES[mode]} if mode else {}
    command = [sys.executable, "-m", validation.__name__, device, str(path)]
    try:
        done = subprocess.run(command, env=environment, stdout=2, stderr=subprocess.PIPE, timeout=MOST_SECONDS)
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][-300:]
        failure = f"exit status {done.returncode}: {last_words}" if done.returncode else None
    except subprocess.TimeoutExpired:
        failure = f"it took more than {MOST_SECONDS:,} seconds"
    parts = (
        load_json(path, parts_of) if path.exists() else [stored_matrix(MatrixRun(device.partition(":")[0], mode=mode))]
    )
    if failure:
        parts[0]["cells"].append(Cell("validation", "automatic", "any", "runs to its end", FAILED, failure)._asdict())
    return parts


def _show(run: MatrixRun) -> int:
    """The number of failures. An operation that is refused in every cell is one, as when FusedSDPA does not load."""
    outcomes = defaultdict(set)
    for cell in run.cells:
        outcomes[cell.subject].add(cell.outcome)
    failed = [it for it in run.cells if it.outcome == FAILED or outcomes[it.subject] == {UNSUPPORTED}]
    listing = table("", "")
    for cell in failed:
        listing.add_row(f"{cell.subject}, {cell.feature}, {cell.dtype}", cell.reason)
    counts = Counter(cell.outcome for cell in run.cells)
    summary = ", ".join(f"{counts[it]} {it}" for it in OUTCOMES if counts[it])
    note = (run.hardware or "") + "; nothing is timed in simulation" * run.simulated
    section(run.name, note, summary, *[listing] * bool(failed))
    return len(failed)
