"""A linear layer as the fused operations see it, whether it is plain, adapted or quantised."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _compat
from ..foreign import calls_are_intercepted, has_hooks, is_library_code


class Weights(NamedTuple):
    """The result is `x @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor | None


class Projection:
    """Any projection can be called. One that does nothing but multiply also hands out its weights."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_plain = is_plain_linear(module) and not has_hooks(module)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module.forward(x) if self.is_plain else self.module(x)

    def weights(self) -> Weights | None:
        """They are fetched on each call, as sharding and optimizers exchange them."""
        if not self.is_plain or calls_are_intercepted():
            return None
        held = self.module._parameters  # Quicker than the attributes, but FSDP1 and replicas keep theirs elsewhere.
        if len(held) == 2 and "weight" in held:
            return Weights(held["weight"], held["bias"])
        return Weights(self.module.weight, self.module.bias)


def is_plain_linear(module: nn.Module) -> bool:
    """Fake quantisation, for one, may change all linear layers at once."""
    return (
        type(module) is nn.Linear
        and is_library_code(nn.Linear.forward)
        and _compat.is_torchs_linear(nn.functional.linear)
    )
