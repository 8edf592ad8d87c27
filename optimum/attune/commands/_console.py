"""What the commands' output has in common."""

import sys
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

UNWRAPPED = 200


def section(title: str, note: str, *parts: RenderableType) -> None:
    """Print a heading, indented parts and an empty line. Brackets and colons in names stay text."""
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else UNWRAPPED)
    with console.capture() as capture:
        console.print(Text.assemble((title, "bold"), "  ", (note, "dim")))
        for part in parts:
            console.print(Padding.indent(part, 2))
    print(*(line.rstrip() for line in capture.get().splitlines()), "", sep="\n")


def table(*headers: str, numeric: bool = False) -> Table:
    """A light table. With `numeric`, every column but the first is aligned right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headers))
    for position, header in enumerate(headers):
        result.add_column(header, justify="right" if numeric and position else "left", overflow="fold")
    return result


def size(count: int | None) -> str:
    if count is None:
        return "unknown"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def device_words(device: dict[str, Any]) -> str:
    """An `environment.describe` answer, in words."""
    threads = device["threads"]
    return f"{device['hardware']}, " + (
        f"{threads} thread{'s' * (threads != 1)}" if threads else size(device["memory"])
    )
