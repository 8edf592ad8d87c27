import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it must be set before any is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("ATTUNE_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    """The best device present."""
    return torch.device("cuda" if HAS_GPU else "cpu")
