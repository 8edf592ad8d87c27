"""`optimum-cli attune dashboard FOLDER -o FILE.html`: benchmark results as one page."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..benchmarking.dashboard.data import page_data
from ..benchmarking.dashboard.folder import read_folder
from ..benchmarking.dashboard.page import render
from ..benchmarking.results import ResultsError
from . import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="FOLDER", type=Path, help="pytest-benchmark JSON, stored or matrix results, at any depth"
    )
    parser.add_argument("-o", "--output", metavar="FILE.html", type=Path, required=True, help="the page to write")


def run(args: Namespace) -> int:
    if args.output.is_dir() or args.output.suffix.lower() == ".json":
        raise UsageError(f"--output must name an HTML file, not a folder or results: {args.output}")
    try:
        runs, matrices, skipped = read_folder(args.folder)
        for problem in skipped:
            print(f"skipped {problem}", file=sys.stderr)
        if not runs and not matrices:
            raise UsageError(f"{args.folder} holds no usable benchmark results")
        page = render(page_data(runs, skipped, matrices))
    except ResultsError as error:
        raise UsageError(error) from None
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(page, encoding="utf-8", newline="\n")
    print(f"wrote {args.output} (runs: {len(runs) + len(matrices):,}, files skipped: {len(skipped):,})")
    return 0
