import pytest
import transformers

from tests.integrations.conftest import _no_telemetry, folder  # noqa: F401


@pytest.fixture(autouse=True)
def _as_transformers_leaves_torch():
    """Once it has found a card, it replaces torch's `gather`, `scatter` and `compile`. Any trainer makes it look."""
    assert transformers.utils.is_torch_hpu_available()
