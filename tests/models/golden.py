"""The golden checkpoints, and models made from them."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from optimum import attune

GOLDEN = Path(__file__).parent / "data" / "golden"
# "gsa-options" has every option that the golden GSA lacks.
KINDS = ("rwkv6", "gsa", "gsa-options")
GSA_OPTIONS = {"num_heads": 4, "num_kv_heads": 2, "expand_k": 0.5, "use_short_conv": True, "feature_map": "t2r"}


def golden_fields(name):
    return json.loads((GOLDEN / name / "config.json").read_text())


def golden_tensors(name):
    return load_file(GOLDEN / name / "model.safetensors")


def expected_of(name):
    return load_file(GOLDEN / name / "expected.safetensors")


def write_checkpoint(folder, fields, tensors):
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / "model.safetensors")
    return folder


def random_gsa(**options):
    """Its weights are large enough for every part to show in the logits."""
    config = attune.GSAConfig(**{**golden_fields("gsa"), "intermediate_size": 32, "initializer_range": 0.2, **options})
    return attune.GSAForCausalLM(config).eval()


def model_of(kind, **options):
    if kind == "gsa-options":
        return random_gsa(**GSA_OPTIONS, **options)
    model_class = attune.Rwkv6ForCausalLM if kind == "rwkv6" else attune.GSAForCausalLM
    return model_class.from_pretrained(GOLDEN / kind, **options)


def random_ids(rows, length, device="cpu"):
    return torch.randint(3, 96, (rows, length)).to(device)


def assert_close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, check_device=False)


def assert_gives_golden_logits(model, name):
    expected = expected_of(name)
    with torch.no_grad():
        assert_close(model(expected["input_ids"][:, :12]).logits, expected["logits"][:, :12])
