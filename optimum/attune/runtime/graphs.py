"""Records a step's kernels once and launches them again without Python, on devices that can: CUDA and HPU graphs."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import (
    construct_storage_from_data_pointer,
    cuda_begin_allocate_to_pool,
    cuda_current_raw_stream,
    cuda_end_allocate_to_pool,
    foreach_copy,
)
from ..backends import devices

SMALLEST_BUCKET = 32
_turn = threading.RLock()
_working_threads: list[int] = []
_failed: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point at these


def some_device_may_replay() -> bool:
    """Whether a model could be moved to such a device on this machine. It starts no driver to find out."""
    return torch.cuda.device_count() > 0 or devices.some_device_may_compile_each_shape()


def can_replay(device: torch.device) -> bool:
    """CUDA's graphs share cuBLAS's workspace, so they run on one stream: the default one, whose handle is 0."""
    if devices.defers_work(device):
        return True
    if device.type != "cuda":
        return False
    return not cuda_current_raw_stream(torch.cuda.current_device() if device.index is None else device.index)


def bucket(length: int) -> int:
    """The first of 32, 48, 64, 96, 128, 192, ... that holds `length`: two shapes per doubling, under a third wasted."""
    power = max(1 << (length - 1).bit_length(), SMALLEST_BUCKET)
    return power * 3 // 4 if power > SMALLEST_BUCKET and length <= power * 3 // 4 else power


def rounded(size: int, steps: int) -> int:
    """Up to one of so many sizes for each doubling."""
    step = max(1, (1 << (size.bit_length() - 1)) // steps)
    return -(-size // step) * step


def are_close(replayed: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether they differ by no more than other kernels' rounding does."""
    is_exact = all(it.element_size() > 2 for it in expected) and not torch.is_autocast_enabled(expected[0].device.type)
    tolerance = 1e-3 if is_exact and torch.backends.cuda.matmul.fp32_precision != "tf32" else 0.1
    error, size = (
        torch.stack(
            [torch.linalg.vector_norm(it, dtype=torch.promote_types(it.dtype, torch.float32)).float() for it in part]
        ).norm()
        for part in (map(torch.sub, replayed, expected), expected)
    )
    return bool(error <= tolerance * size)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Tensors of one kind go in one launch."""
    groups: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for pair in zip(targets, sources, strict=True):
        groups.setdefault((pair[0].dtype, pair[0].device), []).append(pair)
    for pairs in groups.values():
        pairs[0][0].copy_(pairs[0][1]) if len(pairs) == 1 else foreach_copy(*zip(*pairs, strict=True))


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def forked_generator(device: torch.device, state: Tensor | None = None) -> Iterator[None]:
    """The block draws from `state`, or what the code after it does. That code draws as if the block had not."""
    module = torch if device.type == "cpu" else torch.get_device_module(device)
    where, before = () if module is torch else (device,), random_state(device)
    try:
        module.set_rng_state(before if state is None else state, *where)
        yield
    finally:
        module.set_rng_state(before, *where)


def records_training(device: torch.device) -> bool:
    """Whether graphs there can share a pool of memory, and leave tensors in it for one another."""
    return device.type == "cuda" and can_replay(device)


def new_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else []


def lent(x: Tensor) -> Tensor:
    """A recording's result, without a claim on its memory. It is valid until another graph of the pool is replayed."""
    storage = x.untyped_storage()
    borrowed = construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes())
    return x.new_empty(0).set_(borrowed, x.storage_offset(), x.shape, x.stride())


def allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def available(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - allocated(device)


def free_unused_memory(device: torch.device) -> None:
    """Only this frees the memory of graphs that are gone."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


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


def capture(step: Callable[[], object], device: torch.device, pool: Any = None) -> Callable[[], None]:
    """Record `step` and return what replays it. Some devices run it while they record.

    It must have run before, so that its kernels are loaded, and must write its results into tensors that outlive it.
    """
    collects = gc.isenabled()
    gc.disable()  # Freeing another graph would end the capture.
    torch.clear_autocast_cache()  # A cached cast of a weight would neither follow the weight nor stay allocated.
    try:
        return _record(step, device, pool)
    finally:
        torch.clear_autocast_cache()
        if collects:
            gc.enable()


def _record(step: Callable[[], object], device: torch.device, pool: Any) -> Callable[[], None]:
    if devices.defers_work(device):
        return devices.record_deferred(step)
    stream, workspaces = _lane(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda.synchronize()
        if pool is None:
            free_unused_memory(device)
        _place_workspaces(device, workspaces)
        graph, pool = _begin(pool)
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


def _begin(pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    """All graphs write to the same two tensors of the random generator, which the first one makes in its own mode."""
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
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
