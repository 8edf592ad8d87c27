"""The few facts about devices that code outside the backends needs."""

import torch


def reads_are_free(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values without waiting for a device."""
    return tensor.is_cpu


def can_read(tensor: torch.Tensor) -> bool:
    """Whether Python can look at the tensor's values at all: not on meta, nor while a CUDA graph is captured."""
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def integer_limit(device: torch.device) -> int:
    """A bound below which the device's int64 is exact. Gaudi's lazy mode computes it as int32."""
    return 2**31 - 1 if device.type == "hpu" else 2**62
