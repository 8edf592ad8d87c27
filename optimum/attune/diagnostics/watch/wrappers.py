"""Sees through the wrappers of data parallelism and of torch.compile, so that a file fits the bare model."""

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The model and what it wraps, from the outside in."""
    inner = model.module if isinstance(model, DistributedDataParallel) else model._modules.get("_orig_mod")
    return [model] if inner is None else [model, *layers_of(inner)]


def bare(model: nn.Module) -> nn.Module:
    return layers_of(model)[-1]


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "_local_tensor")
