"""One new token through each layer's recurrence, as in `generate`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum import attune

from .base import Call, Case, Rival, require_close
from .decode import replayed
from .recurrence_peers import FLA, fla_function
from .recurrence_problem import SLOTS, Shape, random_inputs

LAYERS = 24  # Each has its own state, so that large states are not served from the L2 cache.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-2}
Step = Callable[[Any], tuple[Tensor, Any]]  # From a state to the output and the next state.


def _parts(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _random_state(shape: Shape, generator: torch.Generator) -> Any:
    random = partial(torch.randn, shape.batch, generator=generator, device=generator.device)
    if shape.operation == "wkv4":
        return random(*shape.width), random(*shape.width).exp(), random(*shape.width)
    heads, size = shape.width
    if shape.operation == "wkv6":
        return random(heads, size, size)
    return random(heads, size, SLOTS), random(heads, SLOTS, size)


def _ours(operation: str, inputs: Sequence[Tensor], backend: str | None = None) -> Step:
    function = getattr(attune.ops, operation)
    return lambda state: function(*inputs, initial_state=state, output_final_state=True, backend=backend)


def _fla(operation: str, inputs: Sequence[Tensor]) -> Step:
    function = fla_function("fused_recurrent", operation)
    return lambda state: function(*inputs, initial_state=state, output_final_state=True)


def _transformers(operation: str, inputs: Sequence[Tensor]) -> Step:
    from transformers.models.rwkv.modeling_rwkv import rwkv_linear_attention_cpu

    k, v, w, u = inputs
    return partial(rwkv_linear_attention_cpu, (-w).log(), u, k, v)


def rivals(shape: Shape, graphed: bool, device: torch.device) -> dict[str, Rival]:
    generator = torch.Generator(device).manual_seed(0)
    inputs = random_inputs(shape, generator)
    if shape.operation == "wkv4":
        inputs[2] = -inputs[2].float().exp()
    states = [_random_state(shape, generator) for _ in range(LAYERS)]

    def prepare(way: Callable[[str, Sequence[Tensor]], Step]) -> Call:
        step = way(shape.operation, inputs)
        call = torch.no_grad()(lambda: [step(state) for state in states])
        return replayed(call) if graphed else call

    def verify(results: list[tuple[Tensor, Any]]) -> dict[str, Any]:
        out, state = _ours(shape.operation, [x.double() for x in inputs], "reference")(states[-1])
        return require_close([results[-1][0], *_parts(results[-1][1])], [out, *_parts(state)], TOLERANCE[shape.dtype])

    found = {"automatic": Rival("ours", partial(prepare, _ours), verify)}
    if shape.operation == "wkv4":
        found["transformers"] = Rival("peer", partial(prepare, _transformers), verify)
    elif device.type == "cuda":
        found[FLA] = Rival("peer", partial(prepare, _fla), verify)
    return found


def _case(device_type: str, shape: Shape, graphed: bool = False) -> Case:
    compiled = ("automatic", *[FLA] * (shape.operation != "wkv4")) if device_type == "cuda" and not graphed else ()
    title = f"{shape} step {'graph' if graphed else 'eager'}"
    build = partial(rivals, shape, graphed)
    return Case("recurrence", title, device_type, build, ("automatic",), compiled, LAYERS, {"seconds": 0.3})


_GPU_WIDTHS = {"wkv4": (2048,), "wkv6": (32, 64), "gsa": (4, 512)}
_CPU_WIDTHS = {"wkv4": (768,), "wkv6": (12, 64), "gsa": (12, 64)}
CASES = (
    *(
        _case("cuda", Shape(operation, 8, 1, width, torch.bfloat16), graphed)
        for operation, width in _GPU_WIDTHS.items()
        for graphed in (False, True)
    ),
    *(_case("cpu", Shape(operation, 1, 1, width, torch.float32)) for operation, width in _CPU_WIDTHS.items()),
)
