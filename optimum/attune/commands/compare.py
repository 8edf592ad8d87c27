"""`optimum-cli attune compare`: judge two result files."""

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from ..benchmarking.compare import Comparison, compare_runs
from ..benchmarking.compare_report import as_markdown, as_text
from ..benchmarking.results import ResultsError, load_run
from . import UsageError


def _percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ArgumentTypeError(f"expected a percentage such as 2 or 2.5%, got {text!r}")
    return percent / 100


def add_threshold(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threshold",
        type=_percentage,
        default="2%",
        metavar="PERCENT",
        help="the slowdown that counts as a regression (default: %(default)s)",
    )


def add_judging_arguments(parser: ArgumentParser) -> None:
    add_threshold(parser)
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    parser.epilog = (
        "Exits with 1 if any benchmark regressed in time or memory, 2 if the input is unusable, and 0 otherwise."
    )


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE.json", help="results of bench or pytest-benchmark, before a change")
    parser.add_argument("head", metavar="HEAD.json", help="the same, after it")
    add_judging_arguments(parser)


def announce(comparison: Comparison, markdown: bool) -> int:
    """Print a comparison and give its exit code."""
    report = as_markdown(comparison) if markdown else as_text(comparison)
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if comparison.regressed else 0


def run(args: Namespace) -> int:
    try:
        comparison = compare_runs(load_run(args.base), load_run(args.head), args.threshold)
    except ResultsError as error:
        raise UsageError(str(error)) from None
    return announce(comparison, args.markdown)
