"""The parts of a layer, the experts and the loss on each backend, against float64 on the CPU."""

import functools

import torch

from optimum.attune.ops._experts import experts
from optimum.attune.ops._gated_norm import gated_norm
from optimum.attune.ops._glu import glu
from optimum.attune.ops._layer_norm import layer_norm
from optimum.attune.ops._linear_cross_entropy import linear_cross_entropy
from optimum.attune.ops._rms_norm import rms_norm
from optimum.attune.ops._rotary import RotaryStyle, rotary
from optimum.attune.ops._short_convolution import short_convolution
from optimum.attune.ops._token_log_probs import token_log_probs
from tests.matrix.cells import LAYER_OPERATIONS, on_cells, operation_cells
from tests.matrix.crossing import on_device
from tests.ops.layers.accuracy import results
from tests.patches.tiny import relative_error

ROWS, WEIGHT, HEADS, TABLE = (2, 5, 48), (48,), (2, 3, 5, 16), (1, 5, 16)
TOKENS, VOCABULARY = 40, 2**16 - 3  # With fewer logits the loss would not run in chunks.


def _rotary(style, q, k, *, backend):
    angles = torch.arange(80.0).view(TABLE)[..., : 8 if style.tables == "pairs" else 16]
    return rotary(q, k, *(it.bfloat16().to(q) for it in (angles.cos(), angles.sin())), style=style, backend=backend)


def _experts(x, shares, *parameters, backend):
    chosen = (torch.arange(2 * len(x)).view(-1, 2) * 3 % 4).to(x.device)
    return experts(x / 4, chosen, shares, *parameters, activation="silu", backend=backend)


def _convolution(x, weight, *, backend):
    cu_seqlens = torch.tensor([0, 2, 2, 10], dtype=torch.int32).to(x.device)
    return short_convolution(x, weight, widths=(16, 16, 16), cu_seqlens=cu_seqlens, backend=backend)


def _loss(hidden, weight, bias=None, *low_rank, backend, **options):
    targets = (torch.arange(TOKENS) * 1680).masked_fill(torch.arange(TOKENS) % 5 == 1, -100).to(hidden.device)
    terms = [low_rank] if low_rank else []
    return linear_cross_entropy(hidden / 4, weight, targets, bias=bias, low_rank=terms, **options, backend=backend)


def _scores(hidden, weight, *, backend):
    targets = (torch.arange(len(hidden)) * 7).to(hidden.device)
    return token_log_probs(hidden / 4, weight, targets, temperature=0.9, backend=backend)[:2]


_EXPERTS, _HEAD = [(7, 16), (7, 2), (5, 48, 16), (5, 16, 24)], [(TOKENS, 16), (VOCABULARY, 16)]
# A function, and its inputs' shapes.
CASES = {
    ("rms_norm", "residual"): (functools.partial(rms_norm, eps=1e-5), [ROWS, WEIGHT, ROWS]),
    ("rms_norm", "unit offset"): (functools.partial(rms_norm, eps=1e-5, unit_offset=True), [ROWS, WEIGHT]),
    ("rms_norm", "rounded once"): (functools.partial(rms_norm, eps=1e-5, rounds_once=True), [ROWS, WEIGHT]),
    ("layer_norm", "residual"): (functools.partial(layer_norm, eps=1e-5), [ROWS, WEIGHT, WEIGHT, ROWS]),
    ("rotary", "halves"): (functools.partial(_rotary, RotaryStyle()), [HEADS, HEADS]),
    ("rotary", "half tables"): (functools.partial(_rotary, RotaryStyle(tables="pairs")), [HEADS, HEADS]),
    ("rotary", "interleaved"): (functools.partial(_rotary, RotaryStyle(interleaved=True)), [HEADS, HEADS]),
    ("glu", "gated"): (functools.partial(glu, activation="silu"), [ROWS, ROWS]),
    ("glu", "plain"): (functools.partial(glu, activation="gelu", gated=False), [ROWS]),
    ("short_convolution", "packed"): (_convolution, [(1, 10, 48), (48, 4)]),
    ("gated_norm", "silu"): (functools.partial(gated_norm, eps=1e-5, activation="silu"), [ROWS, ROWS, WEIGHT]),
    ("experts", "gated"): (_experts, _EXPERTS),
    ("experts", "bias"): (_experts, [*_EXPERTS, (5, 48), (5, 16)]),
    ("token_log_probs", "entropy"): (_scores, [(9, 16), (99, 16)]),
    ("linear_cross_entropy", "plain"): (_loss, _HEAD),
    ("linear_cross_entropy", "cap, bias and LoRA"): (
        functools.partial(_loss, softcap=5.0),
        [*_HEAD, (VOCABULARY,), (TOKENS, 8), (VOCABULARY, 8)],
    ),
}


@on_cells([cell for cell in operation_cells() if cell.subject in LAYER_OPERATIONS])
def test_layer_operation(cell, device):
    function, shapes = CASES[cell.subject, cell.feature]
    inputs = [torch.randn(shape).to(getattr(torch, cell.dtype)).requires_grad_() for shape in shapes]
    crossing = on_device(function, device, cell.backend)
    found = results(lambda *tensors, backend: crossing(*tensors), inputs, None)
    exact = results(function, [x.detach().double().requires_grad_() for x in inputs], "reference")
    for ours, plain, truth in zip(found, results(function, inputs, "reference"), exact, strict=True):
        assert relative_error(ours, truth) <= (
            1e-4 if cell.dtype == "float32" else 2 * relative_error(plain, truth) + 1e-4
        )
