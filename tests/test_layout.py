"""Calls go one way through the package, and patching reads no code."""

import ast
import graphlib
import importlib.util
from pathlib import Path

from optimum import attune

ROOT = Path(attune.__file__).parent
# A part may import from its own level and from those after it.
LEVELS = [
    ("__init__", "commands", "diagnostics", "benchmarking"),
    ("loaders",),
    ("api",),
    ("integrations",),
    ("patches",),
    ("families", "runtime", "models"),
    ("ops",),
    ("backends",),
    ("_compat", "_pickles"),
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
FILES = {".".join(it.relative_to(ROOT).with_suffix("").parts): it for it in ROOT.rglob("*.py")}


def imports_of(name):
    package = ".".join(["attune", *name.split(".")[:-1]])
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= package.count(".") + 1:
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package).partition(".")[2]
            for alias in node.names:
                places = (f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", source, f"{source}.__init__")
                yield from [it for place in places if (it := place.strip(".")) in FILES][:1]


GRAPH = {name: set(imports_of(name)) - {name} for name in FILES}


def test_no_import_goes_upward():
    level = {name: LEVEL_OF[name.partition(".")[0]] for name in FILES}
    assert [(name, it) for name, found in GRAPH.items() for it in found if level[it] < level[name]] == []


def test_no_imports_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_patches_know_the_registry_and_no_backend():
    used = {
        it for name, found in GRAPH.items() if name.startswith("patches") for it in found if it.startswith("backends")
    }
    assert used == {"backends.registry", "backends.devices"}


def test_patching_reads_no_bytecode_source_or_stack():
    readers = (
        "co_names",
        "co_consts",
        "co_code",
        "getsource",
        "_getframe",
        "inspect.stack",
        "currentframe",
        "import ast",
    )
    texts = {
        name: path.read_text(encoding="utf-8")
        for name, path in FILES.items()
        if LEVEL_OF[name.partition(".")[0]] in (2, 3, 4, 5) and not name.startswith("models")
    }
    assert [(name, word) for name, text in texts.items() for word in readers if word in text] == []
