"""The wheel, and the package as a user gets it: installed, away from the checkout."""

import json
import os
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("hatchling", reason="building the wheel needs the dev extra")
ROOT = Path(__file__).resolve().parents[1]
NAMESPACES = ("optimum", "optimum/commands", "optimum/commands/register")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "optimum").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(ROOT).as_posix() for path in files if not path.name.startswith(".")}
    assert {"optimum/attune/py.typed", "optimum/attune/benchmarking/dashboard/vendor/uPlot.LICENSE"} <= packed
    assert not packed & {f"{namespace}/__init__.py" for namespace in NAMESPACES}


USE = """
import json, sys, torch
from optimum import attune
from optimum.commands.optimum_cli import main

values = torch.arange(6.0).view(1, 3, 1, 2)
out = attune.ops.attention(torch.zeros(1, 3, 1, 2), values, values, causal=True)
print(json.dumps({"file": attune.__file__, "out": out.flatten().tolist()}), flush=True)
sys.argv = ["optimum-cli", "attune", "dashboard", "results", "-o", "page.html"]
main()
"""


def test_the_wheel_works_installed_outside_the_checkout(wheel, tmp_path):
    # A new environment that borrows this one's libraries, but not its .pth files, which lead to the checkout.
    home = tmp_path / "environment"
    venv.create(home, symlinks=os.name != "nt")
    python = next(home.glob("*/python")) if os.name != "nt" else home / "Scripts" / "python.exe"
    install = ["--python", python, "install", "--quiet", "--no-deps", "--no-index", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    next(home.rglob("site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))

    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "run.json").write_text('{"benchmarks": [{"name": "sort", "stats": {"median": 1.0}}]}')
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([python, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout.splitlines()[0])
    assert Path(facts["file"]).is_relative_to(home)
    assert facts["out"] == pytest.approx([0, 1, 1, 2, 2, 3])
    assert "uPlot" in (tmp_path / "page.html").read_text(encoding="utf-8")
