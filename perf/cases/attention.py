"""`ops.attention` in training: every backend beside its peers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from optimum import attune

from . import peers
from .base import Case, Rival, without_handover
from .problem import Problem, Shape

Way = Callable[[Problem], peers.Attend]

BACKENDS = {
    "cuda": {"automatic": None, "triton": "triton", "sdpa": "sdpa"},
    "cpu": {"automatic": None, "cpu": "cpu", "portable": "portable"},
    "hpu": {"automatic": None, "portable": "portable"},
}
GPU_SHAPES = (Shape(4, 4096, 32, 8, 128, torch.bfloat16), Shape(16, 1024, 32, 8, 64, torch.bfloat16))
GPU_PEERS: dict[str, dict[str, Way]] = {
    "dense": {
        **{name: partial(peers.fused_sdpa, kernel) for name, kernel in peers.FUSED_KERNELS.items()},
        "FlexAttention": peers.flex,
    },
    "padded": {"SDPA with a mask": peers.masked_sdpa, "FlexAttention": peers.flex},
    "packed": {"FlashAttention-2 varlen": peers.flash_varlen, "FlexAttention": peers.flex},
}
_CPU = Shape(1, 2048, 4, 4, 64, torch.float32)
CPU_ROWS: dict[str, tuple[Shape, dict[str, Way]]] = {
    "dense": (_CPU, {"SDPA": peers.sdpa, "SDPA with a mask": peers.masked_sdpa}),
    "padded": (replace(_CPU, batch=4, layout="padded"), {"SDPA with a mask": peers.masked_sdpa}),
    "window-128": (replace(_CPU, window=128), {"SDPA with a mask": peers.sdpa}),
    "dropout-0.1": (replace(_CPU, dropout=0.1), {"SDPA": peers.sdpa}),
    "Dv32": (replace(_CPU, value_dim=32), {"SDPA": peers.sdpa}),
    "learned-bias": (replace(_CPU, learned_bias=True), {"SDPA": peers.sdpa}),
}


def ours(backend: str | None, problem: Problem) -> peers.Attend:
    return lambda: attune.ops.attention(
        problem.q,
        problem.k,
        problem.v,
        causal=problem.causal,
        key_mask=problem.key_mask,
        cu_seqlens=problem.cu_seqlens,
        window=problem.shape.window,
        bias=problem.bias,
        dropout=problem.shape.dropout,
        backend=backend,
    )


def rivals(shape: Shape, peer_ways: dict[str, Way], backward: bool, device: torch.device) -> dict[str, Rival]:
    problem = Problem(shape, device)

    def rival(role: str, way: Way) -> Rival:
        return Rival(role, lambda: problem.step(way(problem), backward), problem.verify)

    return {
        **{name: rival("ours", partial(ours, backend)) for name, backend in BACKENDS[device.type].items()},
        **{name: rival("peer", way) for name, way in peer_ways.items()},
    }


def _both_passes(
    kind: str, shape: Shape, ways: dict[str, Way], device_type: str, gated: tuple[str, ...], compiled: tuple[str, ...]
) -> Iterator[Case]:
    """The forward alone is the training forward, which keeps what the backward needs and shares its kernels."""
    title = f"{kind} B{shape.batch} T{shape.length} D{shape.head_dim}"
    # On a CPU the dense rivals are within a few percent of each other, which 8 rounds cannot resolve.
    rounds = {"min_rounds": 60, "max_rounds": 60} if (kind, device_type) == ("dense", "cpu") else {}
    case = partial(Case, "attention", device_type=device_type, timing={"seconds": 1.0, **rounds})
    yield case(f"{title} forward+backward", rivals=partial(rivals, shape, ways, True), gated=gated, compiled=compiled)
    yield case(f"{title} forward", rivals=partial(rivals, shape, ways, False))


def _cases() -> Iterator[Case]:
    for shape in GPU_SHAPES:
        for layout, ways in GPU_PEERS.items():
            gated, compiled = ("automatic", "triton"), ("triton", "FlexAttention")
            yield from _both_passes(layout, replace(shape, layout=layout), ways, "cuda", gated, compiled)
    # The shortest case: its kernels take less time than that handover.
    short = partial(
        without_handover, partial(rivals, replace(GPU_SHAPES[1], layout="packed"), GPU_PEERS["packed"], True)
    )
    yield Case(
        "attention", "packed B16 T1024 D64 forward+backward, no handover", "cuda", short, timing={"seconds": 1.0}
    )
    for kind, (shape, ways) in CPU_ROWS.items():
        yield from _both_passes(kind, shape, ways, "cpu", ("automatic",), ())
    for layout, ways in (("dense", {"SDPA": peers.sdpa}), ("padded", {"SDPA with a mask": peers.masked_sdpa})):
        yield from _both_passes(layout, replace(GPU_SHAPES[1], layout=layout), ways, "hpu", ("automatic",), ())


CASES = tuple(_cases())
