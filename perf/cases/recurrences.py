"""`ops.wkv4`, `ops.wkv6` and `ops.gsa` in training, beside their peers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum import attune

from . import recurrence_peers as peers
from .base import Case, Rival, require_close, without_handover
from .recurrence_problem import Problem, Recur, Shape, kernel_time, log_decay, ours

Way = Callable[[str, Sequence[Tensor]], Recur]

# Every shape is a new key for flash-linear-attention's tuning, which takes minutes.
GPU_SHAPES = (
    Shape("gsa", 8, 4096, (4, 512), torch.bfloat16),
    Shape("gsa", 2, 12288, (4, 128), torch.bfloat16),
    Shape("wkv6", 8, 4096, (32, 64), torch.bfloat16),
    Shape("wkv6", 1, 16384, (32, 64), torch.bfloat16),
    Shape("wkv4", 8, 4096, (2048,), torch.bfloat16),
    Shape("wkv4", 1, 16384, (2048,), torch.bfloat16),
    Shape("wkv4", 8, 1024, (768,), torch.bfloat16),
)
TRANSFORMERS: dict[str, Way] = {"transformers' loop": peers.transformers_loop}
CPU_ROWS: dict[Shape, dict[str, Way]] = {
    Shape("wkv4", 2, 1024, (768,), torch.float32): TRANSFORMERS,
    Shape("wkv6", 1, 2048, (12, 64), torch.float32): {"per-token loop": peers.token_loop},
    Shape("gsa", 1, 2048, (12, 64), torch.float32): {"per-token loop": peers.token_loop},
}


def automatic(operation: str, inputs: Sequence[Tensor]) -> Recur:
    return lambda: ours(operation, inputs)[0]


def portable(operation: str, inputs: Sequence[Tensor]) -> Recur:
    return lambda: ours(operation, inputs, backend="portable")[0]


def _rival(role: str, way: Way, problem: Problem, backward: bool) -> Rival:
    operation = problem.shape.operation

    def verify(results: Sequence[Tensor]) -> dict[str, Any]:
        recur = way(operation, problem.inputs)
        facts = problem.verify(recur, results)
        if problem.device.type == "cuda" and way is not peers.transformers_loop:  # Too many launches to queue.
            facts.update(kernel_time(problem.step(recur, backward)))
        return facts

    return Rival(role, lambda: problem.step(way(operation, problem.inputs), backward), verify)


def rivals(shape: Shape, peer_ways: dict[str, Way], backward: bool, device: torch.device) -> dict[str, Rival]:
    problem = Problem(shape, device)
    return {
        "automatic": _rival("ours", automatic, problem, backward),
        **({"portable": _rival("ours", portable, problem, backward)} if device.type == "cpu" else {}),
        **{name: _rival("peer", way, problem, backward) for name, way in peer_ways.items()},
    }


class _NoKernels(torch.autograd.Function):
    """The least that a recurrence launched from Python can cost the host."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def host_shares(shape: Shape, device: torch.device) -> dict[str, Rival]:
    """wkv4's benchmark, then without the conversion of the peers' parameter to `w`, then with nothing but that."""
    problem = Problem(shape, device)
    k, v, parameter, u = problem.inputs
    given = k, v, log_decay(parameter).detach().requires_grad_(), u
    whole = problem.step(automatic("wkv4", problem.inputs), backward=True)

    def given_w() -> Sequence[Tensor]:
        return torch.autograd.grad(attune.ops.wkv4(*given)[0], given, problem.grad_out)

    def agrees(gradients: Sequence[Tensor]) -> dict[str, Any]:
        return require_close(gradients[:2], whole()[1:3], 0.0)

    no_kernels = problem.step(lambda: _NoKernels.apply(k, v, log_decay(parameter), u), backward=True)
    return {
        "whole": _rival("other", automatic, problem, True),
        "given w": Rival("other", lambda: given_w, agrees),
        "no kernels": Rival("other", lambda: no_kernels, lambda unwritten: {}),
    }


def ten_times_the_length(shape: Shape, device: torch.device) -> dict[str, Rival]:
    problems = [Problem(replace(shape, length=length), device) for length in (shape.length, 10 * shape.length)]
    return {f"T{problem.shape.length}": _rival("other", automatic, problem, True) for problem in problems}


def _both_passes(shape: Shape, ways: dict[str, Way], device_type: str, **timing: float) -> Iterator[Case]:
    """The forward alone is the training forward, which keeps what the backward needs and shares its kernels."""
    case = partial(Case, "recurrence", device_type=device_type, timing={"seconds": 0.5, **timing})
    compiled = ("automatic", *ways) if device_type == "cuda" and not shape.hard_gates else ()
    training = partial(rivals, shape, ways, True)
    yield case(f"{shape} forward+backward", rivals=training, gated=("automatic",), compiled=compiled)
    yield case(f"{shape} forward", rivals=partial(rivals, shape, ways, False))


def _cases() -> Iterator[Case]:
    for shape in GPU_SHAPES:
        yield from _both_passes(shape, {peers.FLA: peers.fla}, "cuda")
    yield from _both_passes(replace(GPU_SHAPES[2], hard_gates=True), {}, "cuda")
    for shape in GPU_SHAPES[4:6]:  # Their kernels take less time than that handover can.
        build = partial(without_handover, partial(rivals, shape, {peers.FLA: peers.fla}, True))
        yield Case("recurrence", f"{shape} forward+backward, no handover", "cuda", build, timing={"seconds": 0.5})
    build = partial(host_shares, GPU_SHAPES[5])
    yield Case("recurrence", f"{GPU_SHAPES[5]}, the host's shares", "cuda", build, timing={"seconds": 0.5})
    # Apart, since so slow a rival leaves the others one call to a sample.
    for passes, backward in (("forward+backward", True), ("forward", False)):
        build = partial(rivals, GPU_SHAPES[-1], TRANSFORMERS, backward)
        timing = {"min_rounds": 3, "max_rounds": 3}
        yield Case("recurrence", f"{GPU_SHAPES[-1]} {passes}, against a loop", "cuda", build, timing=timing)
    for shape, ways in CPU_ROWS.items():
        yield from _both_passes(shape, ways, "cpu", min_rounds=5)
        yield from _both_passes(replace(shape, dtype=torch.bfloat16), {}, "hpu")
    for device_type, shape in (("cuda", GPU_SHAPES[4]), ("cpu", next(iter(CPU_ROWS)))):
        build = partial(ten_times_the_length, shape)
        yield Case("recurrence", f"{shape} and ten times the length", device_type, build, timing={"seconds": 0.5})


CASES = tuple(_cases())
