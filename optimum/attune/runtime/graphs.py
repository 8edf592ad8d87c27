"""Records a step's kernels once and launches them again without Python, on devices that can: CUDA graphs."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda_begin_allocate_to_pool, cuda_end_allocate_to_pool

SMALLEST_BUCKET = 32
_turn = threading.RLock()
_working_threads: list[int] = []
_failed: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point at these


def some_device_may_replay() -> bool:
    """Whether a model could be moved to such a device on this machine. It starts no driver to find out."""
    return torch.cuda.device_count() > 0


def can_replay(device: torch.device) -> bool:
    """Graphs share cuBLAS's workspace, so they run on one stream."""
    return device.type == "cuda" and torch.cuda.current_stream(device) == torch.cuda.default_stream(device)


def bucket(length: int) -> int:
    """The first of 32, 48, 64, 96, 128, 192, ... that holds `length`: two shapes per doubling, under a third wasted."""
    power = max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
    return power * 3 // 4 if power > SMALLEST_BUCKET and length <= power * 3 // 4 else power


def are_close(replayed: Tensor, expected: Tensor) -> bool:
    """Whether they differ by no more than other kernels' rounding does."""
    is_exact = expected.element_size() > 2 and not torch.is_autocast_enabled(expected.device.type)
    tolerance = 1e-3 if is_exact and torch.backends.cuda.matmul.fp32_precision != "tf32" else 0.1
    return bool((replayed.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def forked_generator(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """The block draws the random numbers that the code after it does."""
    is_host = device.type == "cpu"
    return torch.random.fork_rng([] if is_host else [device], device_type="cuda" if is_host else device.type)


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
