"""The cells of the matrix. It is compact, because on a GPU each costs a compilation."""

import pytest

from optimum.attune.backends import registry
from optimum.attune.benchmarking.matrix import Cell
from tests import devices

AUTOMATIC = "automatic"
_RECURRENT = ("state", "extreme decays", "packed", "one token")
LAYER_OPERATIONS = {
    "rms_norm": ("residual", "unit offset", "rounded once"),
    "layer_norm": ("residual",),
    "rotary": ("halves", "half tables", "interleaved"),
    "glu": ("gated", "plain"),
    "short_convolution": ("packed",),
    "gated_norm": ("silu",),
    "experts": ("gated", "bias"),
    "linear_cross_entropy": ("plain", "cap, bias and LoRA"),
    "token_log_probs": ("entropy",),
}
OPERATIONS = {
    "attention": ("causal", "padded", "packed", "window", "bias", "learned bias", "cap and sinks", "dropout", "decode"),
    "wkv4": (*_RECURRENT, "padded"),
    "wkv6": _RECURRENT,
    "gsa": _RECURRENT,
    "gated_delta_rule": (*_RECURRENT, "parallel keys"),
    **LAYER_OPERATIONS,
}
MODELS = ("Llama", "GPT-2", "Whisper", "RWKV-4", "RWKV-6", "GSA")


def operation_cells():
    """Every feature in float32 and bfloat16, and the first in float16, on every backend but the oracle."""
    forced = devices.current().forced_backend
    backends = [forced] if forced else [name for name in registry.all_backends() if name != "reference"]
    return [
        Cell(operation, backend, dtype, feature)
        for operation, features in OPERATIONS.items()
        for backend in backends
        if operation not in LAYER_OPERATIONS or hasattr(registry.named(backend), operation)
        for dtype, wanted in (("float32", features), ("bfloat16", features), ("float16", features[:1]))
        for feature in wanted
    ]


def model_cells():
    backend = devices.current().forced_backend or AUTOMATIC
    cells = [Cell(model, backend, "float32", feature) for model in MODELS for feature in ("training", "generation")]
    return [*cells, Cell("Llama", backend, "bfloat16", "reward pair")]


def name_of(cell):
    return "-".join(cell[:4]).replace(",", "").replace(" ", "_")


def on_cells(cells):
    return pytest.mark.parametrize("cell", cells, ids=name_of)
