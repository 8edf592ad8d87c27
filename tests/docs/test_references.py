"""What the pages point to exists: files, headings, commands, public names and error messages."""

import ast
import re
import shlex
from argparse import ArgumentParser

import pytest

from optimum import attune
from optimum.commands.register.attune import SUMMARIES, AttuneCommand

from .pages import PAGES, ROOT, anchors_of, fences_of, tokens_of


def links_of(page):
    found = (token.attrs.get("href") or token.attrs.get("src") for token in tokens_of(page))
    return [link for link in found if link and "://" not in link]


def code_of(page):
    inline = [token.content for token in tokens_of(page) if token.type == "code_inline"]
    return inline + [line for fence in fences_of(page, "sh", "bash") for line in fence.splitlines()]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links_of(page):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    assert set(PAGES) - {"README.md"} <= set(links_of("README.md"))


def test_every_public_name_and_command_is_listed():
    names = {part for code in code_of("docs/api.md") for part in code.split(".")}
    assert {name for name in attune.__all__ if not name.startswith(("AutoModel", "__"))} <= names
    assert set(SUMMARIES) <= {
        code.split()[2] for code in code_of("docs/cli.md") if code.startswith("optimum-cli attune")
    }


def test_make_targets_exist_and_are_listed():
    targets = set(re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE))
    named = {code.split()[1] for page in PAGES for code in code_of(page) if code.startswith("make ")}
    assert named == targets - {"help", "setup"}


def test_command_lines_parse():
    parser = ArgumentParser()
    AttuneCommand.parse_args(parser)
    lines = [line for page in PAGES for fence in fences_of(page, "sh", "bash") for line in fence.splitlines()]
    commands = [shlex.split(line, comments=True)[2:] for line in lines if line.startswith("optimum-cli attune")]
    assert {parser.parse_args(words).attune_command for words in commands} >= {"info", "check", "bench"}


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "optimum").rglob("*.py")]
    texts = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    source = "\n".join(text for text in texts if isinstance(text, str))
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    table = page.partition("## Errors and warnings from attune")[2].partition("\n## ")[0]
    quoted = [part for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for part in cell.split("`")[1::2]]
    assert len(quoted) > 10
    assert [part for part in quoted if part not in source] == []
