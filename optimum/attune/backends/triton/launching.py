"""How the project's kernels are declared and launched, whatever they compute."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class Card(NamedTuple):
    """What choosing a configuration needs to know about a GPU."""

    capability: int  # 90 for sm_90; 0 for Triton's interpreter
    multiprocessors: int
    l2_bytes: int


INTERPRETER = Card(0, 4, 2**16)


@functools.cache
def card_of(device: torch.device) -> Card:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major * 10 + properties.minor, properties.multi_processor_count, properties.L2_cache_size)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but no new length, stride or offset compiles the kernel again.

    Triton specialises on integers that equal 1 or divide by 16, and on pointers' alignment. That is switched off
    for integers with a type annotation and for pointers named `p_...`. Upper-case pointers are 16-byte aligned.
    """
    parameters = inspect.signature(function).parameters
    general = [name for name, it in parameters.items() if isinstance(it.annotation, tl.dtype) or name.startswith("p_")]
    return triton.jit(function, do_not_specialize=general)


def launch(function: Any, grid: tuple[int, ...], device: torch.device, arguments: tuple[Any, ...], **options: Any) -> None:
    """Triton launches on the current device, which is not the tensors' one in a model spread over several."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            function[grid](*arguments, **options)
    else:
        function[grid](*arguments, **options)
