"""Records a step's kernels once and launches them again without Python, on devices that can: CUDA graphs."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import cuda_begin_allocate_to_pool, cuda_end_allocate_to_pool

_turn = threading.RLock()
_working_threads: list[int] = []
_failed: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point at these


def some_device_may_replay() -> bool:
    """Whether a model could be moved to such a device on this machine. It starts no driver to find out."""
    return torch.cuda.device_count() > 0


def can_replay(device: torch.device) -> bool:
    """Graphs share cuBLAS's workspace, so they run on one stream."""
    return device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def settings(device: torch.device) -> tuple[object, ...]:
    """Those of torch's switches that a recording freezes."""
    matmul = torch.backends.cuda.matmul
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
    )


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Marks work that another thread's capture would break: torch refuses to draw random numbers during one."""
    with _turn:
        _working_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _turn:
            _working_threads.remove(threading.get_ident())


@contextlib.contextmanager
def turn_to_capture() -> Iterator[bool]:
    """Whether no other thread is `working`. None starts to until the block ends."""
    with _turn:
        yield set(_working_threads) <= {threading.get_ident()}


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record `step`, without running it, and return what replays it.

    It must have run before, so that its kernels are loaded, and must write its results into tensors that outlive it.
    """
    collects = gc.isenabled()
    gc.disable()  # Freeing another graph would end the capture.
    torch.clear_autocast_cache()  # A cached cast of a weight would neither follow the weight nor stay allocated.
    try:
        return _record(step, device)
    finally:
        torch.clear_autocast_cache()
        if collects:
            gc.enable()


def _record(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    stream, workspaces = _lane(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Only this frees the memory of graphs that are gone.
        _place_workspaces(device, workspaces)
        graph, pool = _begin()
        try:
            step()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The step's own error says more.
                _end(graph, pool, device)
            raise
        _end(graph, pool, device)
    return graph.replay


@functools.cache
def _lane(device: torch.device) -> tuple[torch.cuda.Stream, Any]:
    """The stream that captures run on, and the pool for its cuBLAS workspaces."""
    return torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()


def _place_workspaces(device: torch.device, pool: Any) -> None:
    """Anyone may free cuBLAS's workspaces, as torch.compile does. In a pool that is never released they stay mapped."""
    square = torch.zeros(64, 64, dtype=torch.float16, device=device)
    cuda_begin_allocate_to_pool(device.index, pool)
    try:
        torch.addmm(square[0], square, square @ square)
    finally:
        cuda_end_allocate_to_pool(device.index, pool)
    torch.cuda.current_stream().synchronize()


def _begin() -> tuple[torch.cuda.CUDAGraph, Any]:
    """All graphs write to the same two tensors of the random generator, which the first one makes in its own mode."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    begin = functools.partial(graph.capture_begin, pool=pool, capture_error_mode="thread_local")
    try:
        with torch.inference_mode(False):
            begin()
    except RuntimeError:
        with torch.inference_mode():
            begin()
    return graph, pool


def _end(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch leaves its allocator and its random generator as if the capture went on. A sound one resets the latter.
        _failed.append(graph)
        with contextlib.suppress(RuntimeError):
            cuda_end_allocate_to_pool(device.index, pool)
        sound, _ = _begin()
        try:
            torch.zeros(1, device=device)
        finally:
            sound.capture_end()
        raise
