"""What the plans of all parts share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..foreign import defining_class, has_hooks, is_library_code


class Fusing(NamedTuple):
    """A call for which some backend has fused operations. Without one, plans are given None, and run plain torch."""

    request: str | None  # the backend that was asked for


class Part(NamedTuple):
    """A child, and the plan that stands in for a call of it. Without a plan it is called as a module."""

    module: Any
    plan: Any

    @classmethod
    def of(cls, module: nn.Module, planner: Callable[[Any], Any], harmless: tuple[str, ...] = ()) -> "Part":
        return cls(module, None if has_hooks(module, harmless) or not may_replace(module) else planner(module))

    def __call__(self, x: Tensor, fusing: Fusing | None) -> Tensor:
        return self.module(x) if self.plan is None else self.plan.run(self.module, x, fusing)


def may_replace(module: nn.Module) -> bool:
    """Code that was put around a library's `forward` is there to run, even if it changes no number."""
    kind = type(module)
    return is_library_code(kind.forward) or not is_library_code(defining_class(kind))


def parameter(module: Any, name: str) -> Any:
    """Quicker than the attribute, but FSDP1 and replicas keep their tensors elsewhere."""
    held = module._parameters
    return held[name] if name in held else getattr(module, name)
