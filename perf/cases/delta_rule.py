"""`ops.gated_delta_rule` in training, beside its peers. Queries and keys are normalised inside, as models have it."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from optimum import attune

from .base import Call, Case, Rival, Unavailable, require_close
from .recurrence_peers import FLA, fla_function
from .recurrence_problem import TOLERANCE, kernel_time, saved_bytes

Rule = Callable[..., tuple[Tensor, Any]]
CHUNKED = "transformers' chunks"
_MODEL_FILE = "transformers.models.qwen3_5.modeling_qwen3_5"
_HANDED_OVER = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    dtype: torch.dtype


def _plain_function(name: str) -> Callable[..., Any]:
    """transformers' own, whichever library it would hand the call to."""
    function = getattr(importlib.import_module(_MODEL_FILE), name)
    if isinstance(function, torch.nn.Module):  # as the `kernels` package makes it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def without_fla(call: Call) -> Call:
    """A call of a stock Qwen3.5, as it runs where that library is not installed."""
    plain = {name: _plain_function(name) for name in _HANDED_OVER}
    return mock.patch.multiple(importlib.import_module(_MODEL_FILE), **plain)(lambda: call())


def with_fla(call: Call) -> Call:
    """transformers uses it wherever it is installed."""
    fla_function("chunk", "gated_delta_rule")
    return call


def _ours(**options: str) -> Rule:
    if not hasattr(attune.ops, "gated_delta_rule"):
        raise Unavailable("this revision has no gated delta rule")
    return partial(attune.ops.gated_delta_rule, **options)


def rivals(shape: Shape, backward: bool, device: torch.device) -> dict[str, Rival]:
    random = partial(torch.randn, shape[:3], generator=torch.Generator(device).manual_seed(0), device=device)
    g, beta = torch.nn.functional.logsigmoid(random()) / 8, random().sigmoid().to(shape.dtype)
    q, k, v, d_out = (torch.randn((*shape[:3], 128), dtype=shape.dtype, **random.keywords) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v, g, beta)]

    def results(rule: Rule, inputs: Sequence[Tensor] = inputs, d_out: Tensor = d_out) -> list[Tensor]:
        out = rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
        return [out, *torch.autograd.grad(out, inputs, d_out)] if backward else [out]

    @functools.cache
    def expected() -> list[Tensor]:
        """Of the last row's last head, in float64."""
        place = device if device.type == "cuda" else "cpu"  # Not every device has float64.
        *leaves, seed = (x[-1:, :, -1:].detach().to(place).double().requires_grad_() for x in (*inputs, d_out))
        return [x.float().to(device) for x in results(_ours(backend="portable"), leaves, seed)]

    def rival(role: str, rule: Callable[[], Rule]) -> Rival:
        def verify(found: Sequence[Tensor]) -> dict[str, Any]:
            facts = require_close([x[-1:, :, -1:] for x in found], expected(), TOLERANCE[shape.dtype] / 5)
            held = saved_bytes(partial(rule(), *inputs, use_qk_l2norm_in_kernel=True))[1]
            facts["saved_over_inputs"] = round(held / sum(x.nbytes for x in inputs), 3)
            return facts | (kernel_time(partial(results, rule())) if device.type == "cuda" else {})

        return Rival(role, lambda: partial(results, rule()), verify)

    everyone = {"automatic": rival("ours", _ours)}
    if device.type == "cuda":
        return everyone | {FLA: rival("peer", partial(fla_function, "chunk", "gated_delta_rule"))}
    if device.type == "cpu":
        everyone["portable"] = rival("ours", partial(_ours, backend="portable"))
    return everyone | {CHUNKED: rival("peer", partial(_plain_function, _HANDED_OVER[0]))}


def _cases() -> Iterator[Case]:
    shapes = (
        ("cuda", Shape(8, 4096, 16, torch.bfloat16)),
        ("cuda", Shape(1, 16384, 16, torch.bfloat16)),
        ("cpu", Shape(1, 2048, 16, torch.float32)),
        ("hpu", Shape(1, 2048, 16, torch.bfloat16)),
    )
    for device_type, shape in shapes:
        title = f"gated_delta_rule B{shape.batch} T{shape.length} H{shape.heads} D128"
        timing = {"seconds": 0.5} | ({"min_rounds": 5} if device_type == "cpu" else {})
        case = partial(Case, "recurrence", device_type=device_type, timing=timing)
        compiled = ("automatic", FLA) if device_type == "cuda" else ()
        training = partial(rivals, shape, True)
        yield case(f"{title} forward+backward", rivals=training, gated=("automatic",), compiled=compiled)
        yield case(f"{title} forward", rivals=partial(rivals, shape, False))


CASES = tuple(_cases())
