"""Compiles kernels, and runs one on as many threads as torch may use.

The threads are our own. Numba's pools have a thread count of their own, and its OpenMP pool kills a forked child.
"""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, no_type_check

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ...kernels.recurrence import Recurrence
from .lanes import exp_parts

# Waking a thread costs about as much as this many multiply-adds.
THREAD_WORK = 2**22
_MAX_THREADS = 1024
_FRESH_BYTES = 2**25  # From this size glibc's memory is always new, and each page faults when it is first written.
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Helpers allocate nothing, so they need not count references to arrays, which takes an atomic operation for each view.
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False}
helper: Callable[..., Any] = numba.njit(**_HELPER_OPTIONS)
inlined: Callable[..., Any] = numba.njit(forceinline=True, **_HELPER_OPTIONS)


def kernel(function: Callable[..., None], **options: Any) -> Any:
    """Compiled on its first call in each dtype, and kept on disk where there is a folder to write to."""
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS, **options)
    except RuntimeError:
        return numba.njit(function, nogil=True, **_OPTIONS, **options)


def kernel_of_views(function: Callable[..., None]) -> Any:
    """A kernel that allocates nothing, and so counts no references."""
    return kernel(function, _nrt=False)


@inlined
@no_type_check
def exp(x):
    head, tail = exp_parts(x)
    return head + tail


@intrinsic
def next_task(typing: Any, counter: Any) -> Any:
    """A number that no other thread gets."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


FLUSH = 0x8040  # x86's flags that take subnormal operands and results for zero


@intrinsic
def swap_flush_flags(typing: Any, flags: Any) -> Any:
    """Set this thread's flags and return the old ones. Strong decays make subnormals, which stall x86 processors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(32)
        if not _IS_X86:
            return word(0)
        register = cgutils.alloca_once(builder, word)

        def call(name: str) -> None:
            function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
            function = cgutils.get_or_insert_function(builder.module, function_type, name)
            builder.call(function, [builder.bitcast(register, cgutils.voidptr_t)])

        call("llvm.x86.sse.stmxcsr")
        old = builder.load(register)
        builder.store(builder.or_(builder.and_(old, word(~FLUSH)), values[0]), register)
        call("llvm.x86.sse.ldmxcsr")
        return builder.and_(old, word(FLUSH))

    return types.int32(types.int32), emit


def room_for(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a kernel's result. A large one asks for huge pages, as NumPy's arrays do."""
    x = like.new_empty(shape, dtype=dtype)
    if x.nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        start = x.data_ptr() + -x.data_ptr() % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(x.nbytes - mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
    return x


def array(x: Tensor, dtype: torch.dtype) -> np.ndarray:
    """Contiguous, and the tensor's own memory if that will do."""
    return (x if x.dtype == dtype else x.to(dtype)).contiguous().numpy(force=True)


def by_token(x: Tensor, dtype: torch.dtype) -> np.ndarray:
    """`[B, T, ...]` as `[B * T, ...]`."""
    values = array(x, dtype)
    return values.reshape(-1, *values.shape[2:])


def boundaries(call: Recurrence) -> np.ndarray:
    """Where each sequence starts and ends among the `B * T` tokens."""
    batch, tokens = call.inputs[0].shape[:2]
    if call.cu_seqlens is None:
        return np.arange(0, (batch + 1) * tokens, tokens, dtype=np.int64)
    return array(call.cu_seqlens, torch.int64).clip(0, tokens)


def threads_for(work: int) -> int:
    return max(min(torch.get_num_threads(), work // THREAD_WORK), 1)


def launch(compiled: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Each thread calls the kernel, which takes tasks from a shared counter until none is left."""
    counter = np.zeros(1, np.int64)
    if threads == 1:
        compiled(counter, *arguments)
        return
    others = []
    with contextlib.suppress(RuntimeError):  # No thread may start at exit or past a limit. This one then does the rest.
        for _ in range(threads - 1):
            others.append(_pool.submit(compiled, counter, *arguments))
    compiled(counter, *arguments)
    for other in others:
        if not other.cancel():
            other.result()


def _new_pool() -> None:
    """Threads start on demand. A forked child has none of its parent's."""
    global _pool
    _pool = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="attune")


_pool: ThreadPoolExecutor
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)
