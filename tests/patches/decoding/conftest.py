import pytest

from .simulated import counted_graphs


@pytest.fixture(autouse=True)
def counts(device):
    with counted_graphs(device) as counted:
        yield counted
