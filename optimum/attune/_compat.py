"""Every private name of torch that the package uses. A release that lacks one fails where it is used, not on import.

Each name here is torch's own object, so it costs no Python frame and torch.compile knows it.
"""

import functools
import importlib
import operator
from typing import Any

import torch
from torch.autograd import forward_ad


def _resolve(path: str) -> Any:
    package, *names = path.split(".")
    return functools.reduce(getattr, names, importlib.import_module(package))


class _Missing:
    """Stands for a function or a class that was not there on import."""

    def __init__(self, path: str) -> None:
        self.path = path

    def _found(self) -> Any:
        try:
            return _resolve(self.path)
        except AttributeError:
            package = self.path.partition(".")[0]
            version = importlib.import_module(package).__version__
            raise RuntimeError(f"optimum-attune needs {self.path} here, and {package} {version} lacks it") from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._found()(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._found())


def _private(path: str) -> Any:
    try:
        return _resolve(path)
    except AttributeError:
        return _Missing(path)


# Modes and tracers
DisableAutocast = _private("torch._C._DisableAutocast")
FakeTensor = _private("torch._subclasses.FakeTensor")
are_functorch_transforms_active = _private("torch._C._are_functorch_transforms_active")
get_deterministic_algorithms = _private("torch._C._get_deterministic_algorithms")
get_tracing_state = _private("torch._C._get_tracing_state")
is_any_autocast_enabled = _private("torch._C._is_any_autocast_enabled")
len_torch_dispatch_stack = _private("torch._C._len_torch_dispatch_stack")

# Autograd
current_graph_task_id = _private("torch._C._current_graph_task_id")
top_saved_tensors_default_hooks = _private("torch._C._autograd._top_saved_tensors_default_hooks")
version_of: Any = (
    operator.attrgetter("_version") if hasattr(torch.Tensor, "_version") else _Missing("torch.Tensor._version")
)

# Kernels
flash_attention_for_cpu = _private("torch._scaled_dot_product_flash_attention_for_cpu")
flash_attention_for_cpu_backward = _private(
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
)
flash_attention_forward = _private("torch.ops.aten._flash_attention_forward.default")
is_avx512_bf16_supported = _private("torch.cpu._is_avx512_bf16_supported")
softmax_backward_data = _private("torch._softmax_backward_data")

# CUDA. A build for the CPU has none of these.
cuda_begin_allocate_to_pool = _private("torch._C._cuda_beginAllocateCurrentThreadToPool")
cuda_current_device = _private("torch._C._cuda_getDevice")
cuda_current_raw_stream = _private("torch._C._cuda_getCurrentRawStream")
cuda_end_allocate_to_pool = _private("torch._C._cuda_endAllocateToPool")


def _is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. The level is a variable, so it is read here."""
    return are_functorch_transforms_active() or forward_ad._current_level >= 0


is_transformed: Any = (
    _is_transformed if hasattr(forward_ad, "_current_level") else _Missing("torch.autograd.forward_ad._current_level")
)
