"""Imports go one way, from operations to backends, and torch's private names are in one place."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch

from optimum import attune
from optimum.attune import _compat

ROOT = Path(attune.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("ops", "backends")
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(name):
    """The package's modules that one names in its imports, and the packages that those run on the way."""
    package = name if MODULES[name].name == "__init__.py" else name.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(MODULES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), f"attune.{package}")
            for alias in node.names:
                parts = f"{source}.{alias.name}".split(".")[1:]
                chain = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
                known = [it for it in chain if it in MODULES] or chain[:1]
                found |= {known[-1], *(it for it in known if not f"{name}.".startswith(f"{it}."))}
    return found


def test_imports_go_one_way():
    graph = {name: imports_of(name) for name in MODULES}
    for name, imported in graph.items():
        assert {it.partition(".")[0] for it in imported} <= {"_compat", "backends", name.partition(".")[0]}, name
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle.


def test_backends_holds_nothing_loose():
    assert {path.stem for path in (ROOT / "backends").glob("*.py")} == {"__init__", "base", "devices", "registry"}


def test_private_names_of_torch_are_in_one_place():
    private = re.compile(r"\btorch(\.\w+)*\._(?!pytree|device|checkpoint|foreach)[A-Za-z]")
    files = [
        *MODULES.values(),
        *(it for part in ("runtime", "patches", "families", "integrations") for it in (ROOT / part).rglob("*.py")),
    ]
    assert {path.name for path in files if private.search(path.read_text(encoding="utf-8"))} <= set()


def test_a_private_name_is_torchs_own_object():
    assert _compat.get_tracing_state is torch._C._get_tracing_state


@pytest.mark.parametrize("path", ["torch._C._gone", "torch._gone.name", "torch.ops.aten._gone.default"])
def test_a_missing_name_fails_where_it_is_used(path):
    missing = _compat._private(path)
    for use in (missing, lambda: isinstance(1, missing)):
        with pytest.raises(RuntimeError, match=re.escape(f"needs {path} here, and torch {torch.__version__} lacks")):
            use()
