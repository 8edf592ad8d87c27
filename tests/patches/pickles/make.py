"""Pickles patched models as the first release did: run it with that release, e38f0cd, first on the path."""

import gzip
import io
from pathlib import Path
from unittest import mock

import torch

from optimum import attune
from optimum.attune.backends import devices, graphs
from tests.models.golden import model_of
from tests.patches.constants.models import NormFactorModel, build
from tests.patches.rwkv4.tiny import stock_model
from tests.patches.tiny import tiny_model

IDS = torch.arange(3, 19).view(2, 8)
MODELS = {
    "llama": (
        lambda: tiny_model("llama", num_hidden_layers=1),
        {"backend": "portable", "skip_padding": True, "fuse_loss": True},
    ),
    "gemma": (lambda: build("gemma").eval(), {"fuse_layers": False, "skip_padding": False}),
    "bert": (lambda: build("bert").eval(), {}),
    "gpt2": (lambda: tiny_model("gpt2", n_layer=1), {"graph_decoding": False}),
    "t5": (lambda: tiny_model("t5", "eager", num_layers=1).encoder, {"backend": "reference"}),
    "rwkv4": (stock_model, {"backend": "reference"}),
    "gsa": (lambda: model_of("gsa").eval(), {"backend": "reference"}),
    "norm_factor": (NormFactorModel, {}),
    "gaudi": (lambda: tiny_model("mistral", num_hidden_layers=1), {}),
}

for name, (make, options) in MODELS.items():
    model, file = make(), io.BytesIO()
    with (
        mock.patch.object(graphs, "some_device_may_replay", return_value=name != "gaudi"),
        mock.patch.object(devices, "some_device_may_compile_each_shape", return_value=name == "gaudi"),
    ):
        attune.patch(model, **options)
    with torch.no_grad():
        torch.save({"output": model(IDS)[0], "model": model, "ids": IDS, "options": options}, file)
    Path(__file__).with_name(f"{name}.pt.gz").write_bytes(gzip.compress(file.getvalue(), mtime=0))
