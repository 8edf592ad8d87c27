"""One new token against a long cache. This is bound by memory, so the yardstick is a plain copy."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from optimum import attune

from .attention import BACKENDS
from .base import Call, Case, Rival, require_close
from .peers import FUSED_KERNELS
from .problem import TOLERANCE

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
# A call visits this many caches in turn, as a model visits its layers, so that none is served from the L2 cache.
LAYERS = 8


def replayed(call: Call) -> Call:
    """The same kernels as one CUDA graph, which leaves out the host's time."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call()  # Compiling and planning cannot be captured.
        with torch.cuda.graph(graph, stream=stream):
            results = call()
    torch.cuda.synchronize()

    def replay(inputs: Call = call) -> Any:  # A graph does not keep the tensors that it reads alive.
        graph.replay()
        return results

    return replay


def rivals(keys: int, dtype: torch.dtype, graphed: bool, device: torch.device) -> dict[str, Rival]:
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    query = random(1, HEADS, 1, HEAD_DIM)
    caches = random(LAYERS, 2, 1, KV_HEADS, keys, HEAD_DIM)  # Heads first, as transformers keeps them.
    heads_first = [(query, k, v) for k, v in caches]
    tokens_first = [tuple(x.transpose(1, 2) for x in layer) for layer in heads_first]

    def ours(backend: str | None) -> list[Tensor]:
        return [attune.ops.attention(q, k, v, causal=True, backend=backend) for q, k, v in tokens_first]

    def sdpa() -> list[Tensor]:
        return [scaled_dot_product_attention(q, k, v, enable_gqa=True) for q, k, v in heads_first]

    @functools.cache
    def expected() -> list[Tensor]:
        groups = query.float().view(1, KV_HEADS, -1, HEAD_DIM) * HEAD_DIM**-0.5
        return [((groups @ k.float().mT).softmax(-1) @ v.float()).flatten() for k, v in caches]

    def verify(outputs: list[Tensor]) -> dict[str, Any]:
        return require_close((out.flatten() for out in outputs), expected(), TOLERANCE[dtype])

    def rival(role: str, call: Call) -> Rival:
        return Rival(role, lambda: replayed(call) if graphed else call, verify)

    # One large copy of half the bytes reads and writes as many as decoding reads.
    source = caches[: LAYERS // 2]

    def copy() -> Call:
        return partial(torch.empty_like(source).copy_, source)

    def verify_copy(copied: Tensor) -> dict[str, Any]:
        return {**require_close([copied], [source], 0.0), "bytes_moved": caches.nbytes // LAYERS}

    torch_ways: dict[str, Callable[[], list[Tensor]]] = {"SDPA": sdpa}
    if device.type == "cuda":
        torch_ways = {name: sdpa_kernel(kernel)(sdpa) for name, kernel in FUSED_KERNELS.items()}
    return {
        **{name: rival("ours", partial(ours, backend)) for name, backend in BACKENDS[device.type].items()},
        **{name: rival("peer", call) for name, call in torch_ways.items()},
        "copy": Rival("other", copy, verify_copy),
    }


def _case(
    device_type: str, keys: int, dtype: torch.dtype, graphed: bool = False, compiled: tuple[str, ...] = ()
) -> Case:
    title = f"decode B1 Tk{keys} D{HEAD_DIM} {'graph' if graphed else 'eager'}"
    build = partial(rivals, keys, dtype, graphed)
    return Case("attention", title, device_type, build, ("automatic",), compiled, LAYERS, {"seconds": 1.0})


CASES = (
    _case("cuda", 32768, torch.bfloat16, compiled=("triton",)),
    _case("cuda", 32768, torch.bfloat16, graphed=True),
    _case("cpu", 4096, torch.float32),
)
