"""The manual's pages, parsed, and a way to run their samples."""

import re
import runpy
from pathlib import Path

import pytest

markdown_it = pytest.importorskip("markdown_it")
ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md"))]


def tokens_of(page):
    """Blocks, each followed by what is inline in it."""
    blocks = markdown_it.MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences_of(page, *languages):
    return [token.content for token in tokens_of(page) if token.type == "fence" and token.info in languages]


def anchors_of(page):
    tokens = tokens_of(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def run_samples(page):
    """As one script in the working folder. It is a file because `check` and budgets name source lines."""
    script = Path("sample.py").resolve()
    script.write_text("\n".join(fences_of(page, "python")), encoding="utf-8")
    return runpy.run_path(str(script), run_name="__main__")
