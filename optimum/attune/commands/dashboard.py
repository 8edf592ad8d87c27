"""`optimum-cli attune dashboard FOLDER`: benchmark results as one page, or their summary as JSON."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..benchmarking.dashboard.commits import Repository
from ..benchmarking.dashboard.data import page_data
from ..benchmarking.dashboard.folder import read_folder
from ..benchmarking.dashboard.page import render
from ..benchmarking.dashboard.summary import FORMAT, VERSION
from ..benchmarking.results import ResultsError
from . import UsageError, print_json
from .compare import add_threshold


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="results of bench, validate, pytest-benchmark or the matrix")
    add("-o", "--output", metavar="FILE.html", type=Path, help="the page to write")
    add("--json", action="store_true", help="print the regressions, and what is behind a peer or too noisy, as JSON")
    add_threshold(parser)


def run(args: Namespace) -> int:
    if args.output is None and not args.json:
        raise UsageError("name the page to write with --output, or ask for --json")
    if args.output and (args.output.is_dir() or args.output.suffix.lower() == ".json"):
        raise UsageError(f"--output must name an HTML file, not a folder or results: {args.output}")
    try:
        runs, matrices, skipped = read_folder(args.folder)
        for problem in skipped:
            print(f"skipped {problem}", file=sys.stderr)
        if not runs and not matrices:
            raise UsageError(f"{args.folder} holds no usable benchmark results")
        data = page_data(runs, skipped, matrices, args.threshold, Repository(args.folder))
    except ResultsError as error:
        raise UsageError(error) from None
    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(render(data), encoding="utf-8", newline="\n")
        counts = f"runs: {len(runs) + len(matrices):,}, files skipped: {len(skipped):,}"
        print(f"wrote {args.output} ({counts})", file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print_json(FORMAT, VERSION, {"threshold": args.threshold, **data["summary"], "skipped": skipped})
    return 0
