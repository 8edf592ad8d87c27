"""The few facts about devices that code outside the backends needs."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._compat import FakeTensor
from .hpu import bridge, graphs, shapes

# What a device's library adds to any module, without changing what it computes: hooks by their file, and attributes.
IDLE_HOOKS = (bridge.NAMING_HOOKS,)
IDLE_ATTRIBUTES = bridge.MODULE_NOTES


def is_plain(tensor: object) -> bool:
    """Whether it is an ordinary tensor or parameter, and not one that is sharded, quantised or traced."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or bridge.is_parameter_class(type(tensor))


def reads_are_free(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values without waiting for a device."""
    return tensor.is_cpu


def norms_step_by_step(tensor: torch.Tensor) -> bool:
    """Whether `torch.rms_norm` rounds there as the operations that spell it out do. Elsewhere it is one kernel."""
    return tensor.is_cpu and tensor.dtype is not torch.float64


def host_bytes(tensor: torch.Tensor) -> bytes | None:
    """The memory of a contiguous tensor, if it lies on the host."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.is_cpu else None


def can_read(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values at all.

    It cannot on meta or while a CUDA graph is captured, and must not where a read cuts the device's graph in two.
    """
    if tensor.is_meta or isinstance(tensor, FakeTensor) or compiles_each_shape(tensor.device):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def integer_limit(device: torch.device) -> int:
    """A bound below which the device's int64 is exact. Gaudi's lazy mode computes it as int32."""
    return 2**31 - 1 if device.type == "hpu" else 2**62


def compiles_each_shape(device: torch.device) -> bool:
    """Whether the device builds a graph for every new shape, so that shapes should repeat."""
    return device.type == "hpu"


def training_length(tokens: int, device: torch.device) -> int:
    """The length that a batch is padded to, so that shapes repeat there."""
    return shapes.training_length(tokens) if compiles_each_shape(device) else tokens


def some_device_may_compile_each_shape() -> bool:
    """Whether a model could be moved to such a device on this machine. It loads nothing to find out."""
    return bridge.is_installed()


def defers_work(device: torch.device) -> bool:
    """Whether the device only records operations until `submit_work`, as Gaudi's lazy mode does."""
    return device.type == "hpu" and not isinstance(found := bridge.find(), str) and found.is_lazy


def submit_work(device: torch.device) -> None:
    """End the graph that such a device is recording, and start it. This does not wait."""
    if defers_work(device) and not isinstance(found := bridge.find(), str):
        found.mark_step()


def record_deferred(step: Callable[[], object]) -> Callable[[], None]:
    """Run `step` on a device that defers work, and return what repeats that work without Python."""
    found = bridge.find()
    assert not isinstance(found, str), found
    return graphs.record(step, found.mark_step)


def skips_padding(device: torch.device) -> bool:
    """Whether batches of ever new shapes are known to run well there."""
    return device.type in ("cpu", "cuda")


def packing_cost(tokens: torch.Tensor) -> int:
    """What packing costs a layer, in tokens times the hidden size squared: for each row on a CPU, once on a GPU."""
    return len(tokens) * 2**20 if tokens.is_cpu else 2**28


def round_length(tokens: int, device: torch.device, fineness: int = 16) -> int:
    """At most 1/`fineness` more on a GPU, whose library spends a millisecond on each product of a new shape."""
    step = min(256, 1 << max(0, (tokens // fineness).bit_length() - 1)) if device.type == "cuda" else 1
    return -(-tokens // step) * step


def memory_of(device: torch.device) -> int:
    """In bytes; 0 where that is not known."""
    if device.type == "hpu":
        return torch.hpu.mem_get_info()[1]  # type: ignore[attr-defined]
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def read_later(tensor: torch.Tensor) -> Callable[[], Any]:
    """Start copying a tensor to the host. The function that is returned waits for that alone, and gives an array."""
    if not tensor.is_cuda:
        return lambda: np.from_dlpack(tensor.cpu())
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def read() -> Any:
        done.synchronize()
        return copy.numpy()

    return read
