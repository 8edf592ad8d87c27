import pytest

from tests.examples.saved_models import save_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("llama"), "llama"))


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
