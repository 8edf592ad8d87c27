"""How the project's kernels are declared and launched, whatever they compute."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from ..._compat import cuda_current_device, cuda_current_raw_stream


class Card(NamedTuple):
    """What choosing a configuration needs to know about a GPU."""

    capability: int  # 90 for sm_90; 0 for Triton's interpreter
    multiprocessors: int
    l2_bytes: int


INTERPRETER = Card(0, 4, 2**16)
_thread = threading.local()
_KNOBS = triton.knobs.runtime
_RUN_IS_KNOWN = (3, 6) <= Version(triton.__version__).release[:2] <= (3, 9)  # `run` takes the arguments given below


def card_of(device: torch.device) -> Card:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major * 10 + properties.minor, properties.multi_processor_count, properties.L2_cache_size)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but no new length, stride or offset compiles the kernel again.

    Triton specialises on integers that equal 1 or divide by 16, and on pointers' alignment. That is switched off
    for integers with a type annotation and for pointers named `p_...`. Upper-case pointers are 16-byte aligned.
    """
    parameters = inspect.signature(function).parameters
    general = [name for name, it in parameters.items() if isinstance(it.annotation, tl.dtype) or name.startswith("p_")]
    return triton.jit(function, do_not_specialize=general)


class Launcher:
    """One specialisation of a kernel: every call must bring the same dtypes, absent arguments and constants.

    That promise lets it skip Triton's inspection of each argument, which takes longer than a small kernel runs.
    """

    def __init__(self, function: Any, device: torch.device, **options: int | None) -> None:
        self._function = function
        self._index = device.index
        self._options = {"enable_fp_fusion": True, **options}  # Newer Triton leaves multiply-adds apart unless asked.
        self._compiled: Any = None

    def __call__(self, programs: int, splits: int, *arguments: Any) -> None:
        grid = (programs, splits, 1)
        index = self._index
        if index is None:  # Only the interpreter takes CPU tensors.
            self._function[grid](*arguments, **self._options)
        elif index != cuda_current_device():  # A model may be spread over several cards.
            with torch.cuda.device(index):
                self(programs, splits, *arguments)
        else:
            if not hasattr(_thread, "has_context"):
                # Encoding a copy-engine descriptor needs a CUDA context, which a new autograd thread lacks.
                torch.cuda.set_device(index)
                _thread.has_context = True
            compiled, stream = self._compiled, cuda_current_raw_stream(index)
            if compiled is None:
                self._compiled = self._function[grid](*arguments, **self._options)
            elif _RUN_IS_KNOWN and not getattr(_KNOBS.launch_enter_hook, "calls", True):
                # No profiler listens, so there is no launch to describe.
                compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
            else:
                compiled[grid](*arguments, stream=stream)


_launchers: dict[tuple[Any, ...], Launcher] = {}


def launch(function: Any, programs: int, spec: Any, tensors: tuple[Tensor | None, ...], *scalars: float) -> None:
    """Run a kernel whose parameters are tensors, then scalars, then a SPEC with `warps` and `stages`."""
    device = tensors[0].device  # type: ignore[union-attr]
    key = (function.fn, device, spec, *[None if x is None else x.dtype for x in tensors])
    launcher = _launchers.get(key)
    if launcher is None:
        # Other cards hold the operands of a matrix product in registers too.
        registers = getattr(spec, "registers", None) if card(device).capability == 90 else None
        options = {"num_warps": spec.warps, "num_stages": spec.stages, "maxnreg": registers}
        if getattr(spec, "overlaps", False):
            options["launch_pdl"] = True
        launcher = _launchers[key] = Launcher(function, device, **options)
    launcher(programs, 1, *tensors, *scalars, spec)


@functools.cache
def card(device: torch.device) -> Card:
    return card_of(device)


def dense(x: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as a layer's result is already."""
    x = x.contiguous()
    return x if x.data_ptr() % 16 == 0 else x.clone()


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def block_for(size: int, largest: int) -> int:
    """A power of two that covers `size` if `largest` allows, and is wide enough for a matrix product."""
    return max(16, min(largest, 1 << (size - 1).bit_length()))
