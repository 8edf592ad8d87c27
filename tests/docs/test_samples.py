"""Each page's Python samples run in order, as a reader would paste them."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from optimum import attune
from optimum.attune.backends import registry
from tests.examples.saved_models import save_model

from .pages import PAGES, fences_of, run_samples

FINCH, MINILM = "RWKV/v6-Finch-1B6-HF", "sentence-transformers/all-MiniLM-L6-v2"
# A folder with a model's name is loaded in its place. Only the guide's first page gets the real weights.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "google-bert/bert-base-uncased": "bert",
    MINILM: "bert",
    "RWKV/rwkv-4-169m-pile": "rwkv",
    FINCH: "rwkv6",
}
PRETRAINED = ("docs/getting-started.md",)
ON_GAUDI = "docs/hpu.md"  # tests/hpu_sim runs it
WITH_SAMPLES = [page for page in PAGES if fences_of(page, "python") and page != ON_GAUDI]


def has_a_process_group(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)


def has_a_padding_token_and_a_tuned_state(request):
    AutoTokenizer.from_pretrained(FINCH, pad_token="</s>").save_pretrained(FINCH)  # as the World tokenizer has
    torch.save({f"blocks.{layer}.att.time_state": torch.randn(2, 16, 16) for layer in range(2)}, "state.pth")


def has_an_encoder_that_pads(request):
    AutoTokenizer.from_pretrained(MINILM, pad_token="</s>").save_pretrained(MINILM)


def has_its_own_registry(request):
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(registry, "_backends", dict(registry.all_backends()))
    monkeypatch.setattr(registry, "_choices", {})


READER = {
    "docs/extending.md": has_its_own_registry,
    "docs/fast-paths.md": has_a_process_group,
    "docs/recurrent-models.md": has_a_padding_token_and_a_tuned_state,
    "docs/training.md": has_an_encoder_that_pads,
}

# What the comments and the text around the samples promise, given the samples' variables and what they printed.
CLAIMS = {
    "README.md": lambda it, out: (
        "padding    taken 3 of 3" in out and it["trainer"].model.config._attn_implementation == "sdpa"
    ),
    "docs/training.md": lambda it, out: (
        attune.stats(it["trainer"]).paths["prefixes"].taken and attune.stats(it["encoder"]).paths["padding"].taken
    ),
    "docs/api.md": lambda it, out: "taken 1 of 2 times" in out and it["q"].grad.any(),
    "docs/benchmarking.md": lambda it, out: "clone" in out and "sample.py:" in out,
    "docs/debugging.md": lambda it, out: (
        re.sub(r"\S*sample\.py", "sample.py", out).startswith(fences_of("docs/debugging.md", "text")[0])
        and "step 3" in out
        and attune.replay(it["model"], it["path"]).subject == "exp"
    ),
    "docs/extending.md": lambda it, out: "mine" in registry.all_backends(),
    "docs/fast-paths.md": lambda it, out: (
        it["output"].logits is None
        and it["model"].lm_head.weight.grad.any()
        and "bert.embeddings.position_ids" in dict(it["reward"].named_buffers()).keys() & it["ddp"].parameters_to_ignore
    ),
    "docs/getting-started.md": lambda it, out: (
        "The river" in out and torch.equal(it["stock"].lm_head.weight, it["model"].lm_head.weight.cpu())
    ),
    "docs/recurrent-models.md": lambda it, out: (
        any(part.grad.any() for part in it["learned"])
        and torch.allclose(it["second"].logits, it["model"](it["ids"]).logits[:, 2:], atol=1e-4)
    ),
}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.pretrained] * (page in PRETRAINED)) for page in WITH_SAMPLES]
)
def test_the_samples_run(page, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, model_type in STAND_INS.items():
        if page not in PRETRAINED and name in "".join(fences_of(page, "python")):
            save_model(Path(name), model_type)
    if page in READER:
        READER[page](request)
    capsys.readouterr()
    variables = run_samples(page)
    if page in CLAIMS:
        assert CLAIMS[page](variables, capsys.readouterr().out)


def test_no_claim_is_passed_over():
    assert {*CLAIMS, *READER, *PRETRAINED} <= set(WITH_SAMPLES)
