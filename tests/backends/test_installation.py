"""The registry in a fresh interpreter: with another distribution's backends, and with no Triton."""

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PLUGIN = {
    "tiny_backend.py": """
from optimum import attune

class Doubler(attune.Backend):
    name = "doubler"

    def reasons(self, call):
        return [] if call.head_dim == 3 else ["needs a head size of 3"]

    def attention(self, q, k, v, **options):
        return 2 * v
""",
    "broken_backend.py": "raise ImportError('the driver is missing')\n",
    "tiny_backend-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny-backend\nVersion: 1.0\n",
    "tiny_backend-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "tiny_backend-1.0.dist-info/entry_points.txt": """
[optimum.attune.backends]
broken = broken_backend:Missing
doubler = tiny_backend:Doubler
not_a_backend = json:dumps
""",
}
SCRIPT = """
import json, sys, warnings

sys.modules["triton"] = None  # Importing it now fails, as it does where it is not installed.
import torch
from optimum import attune

seen = {"loaded_by_import": "tiny_backend" in sys.modules}

def attempt(head_dim, **options):
    q = torch.ones(1, 4, 2, head_dim, requires_grad=True)
    try:
        out = attune.ops.attention(q, q, q, causal=True, **options)
    except attune.BackendError as error:
        return str(error)
    out.sum().backward()
    return [round(out.mean().item(), 3), round(q.grad.mean().item(), 3)]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    seen |= {"able": attempt(3), "unable": attempt(16)}
    seen |= {name: attempt(16, backend=name) for name in ("doubler", "broken", "not_a_backend", "triton", "portable")}
seen["warnings"] = [str(warning.message) for warning in caught if "attune backend" in str(warning.message)]
print(json.dumps(seen))
"""


def _build_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        record = ["tiny_backend-1.0.dist-info/RECORD,,"]
        for name, text in PLUGIN.items():
            wheel.writestr(name, text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
            record.append(f"{name},sha256={digest},{len(text.encode())}")
        wheel.writestr("tiny_backend-1.0.dist-info/RECORD", "\n".join(record))


def _installer():
    if shutil.which("uv"):
        return ["uv", "pip", "install", "--python", sys.executable]
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    pytest.skip("needs pip or uv")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What one fresh interpreter saw. Starting one takes seconds, so the tests share it."""
    folder = tmp_path_factory.mktemp("plugin")
    wheel, site = folder / "tiny_backend-1.0-py3-none-any.whl", folder / "site"
    _build_wheel(wheel)
    subprocess.run([*_installer(), "--quiet", "--no-index", "--no-deps", "--target", site, wheel], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "ATTUNE_BACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_importing_the_package_runs_no_entry_point(seen):
    assert seen["loaded_by_import"] is False


def test_an_installed_backend_is_chosen_where_it_can_run(seen):
    assert (seen["able"], seen["unable"]) == ([2, 2], [1, 1])
    assert "needs a head size of 3" in seen["doubler"]


def test_a_broken_entry_point_warns_once_and_becomes_a_reason(seen):
    assert len(seen["warnings"]) == 2
    assert "broken_backend:Missing failed to load: ImportError: the driver is missing" in seen["broken"]
    assert "subclass of attune.Backend" in seen["not_a_backend"]


def test_without_triton_the_rest_works_and_triton_says_why_not(seen):
    assert seen["portable"] == [1, 1]
    assert "'triton' cannot run" in seen["triton"]
    assert "install" in seen["triton"] or "import" in seen["triton"]
