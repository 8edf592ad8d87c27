"""What the plans of all parts share."""

from typing import Any, NamedTuple

from torch import nn

from ..foreign import defining_class, is_library_code


class Fusing(NamedTuple):
    """A call for which some backend has fused operations. Without one, plans are given None, and run plain torch."""

    request: str | None  # the backend that was asked for
    chains: bool = False  # Runs of steps may be one autograd node each.
    is_token: bool = False  # It is a recorded decoding step, for which a backend may have kernels of their own.


def may_replace(module: nn.Module) -> bool:
    """Code that was put around a library's `forward` is there to run, even if it changes no number."""
    kind = type(module)
    return is_library_code(kind.forward) or not is_library_code(defining_class(kind))


def is_library_module(module: nn.Module) -> bool:
    """A user's own `forward` may draw lots, keep notes or read a global, and one trial would miss that."""
    return is_library_code(type(module)) and is_library_code(type(module).forward)


def parameter(module: Any, name: str) -> Any:
    """Quicker than the attribute, but FSDP1 and replicas keep their tensors elsewhere."""
    held = module._parameters
    return held[name] if name in held else getattr(module, name)
