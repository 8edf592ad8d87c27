"""The few facts about devices that code outside the backends needs."""

import torch

from .._compat import FakeTensor
from .hpu import bridge


def reads_are_free(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values without waiting for a device."""
    return tensor.is_cpu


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
