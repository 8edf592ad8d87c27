from pathlib import Path

from tests.docs.pages import run_samples
from tests.examples.saved_models import save_model


def test_the_pages_sample_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("HuggingFaceTB/SmolLM2-135M"), "llama")  # A folder with a model's name is loaded in its place.
    model = run_samples("docs/hpu.md")["model"]
    assert (model.device.type, model.config._attn_implementation) == ("hpu", "attune")
