import pytest

from optimum.attune.backends import registry
from optimum.attune.backends.triton import TritonBackend


@pytest.fixture(autouse=True)
def _quick_attention(device, monkeypatch):
    """Triton's attention is slow in the interpreter, and has tests of its own. Inside a layer's node it still runs."""
    if device.type != "cuda":
        reference = registry.REFERENCE.attention
        monkeypatch.setattr(TritonBackend, "attention", lambda self, *args, **options: reference(*args, **options))
