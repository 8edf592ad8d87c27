"""A linear layer as the fused operations see it, whether it is plain, adapted or quantised."""

from typing import Any

from torch import Tensor, nn

from ... import _compat
from ..foreign import has_hooks, is_library_code
from .parts import parameter

Weights = tuple[Tensor, Tensor | None]  # The result is `x @ weight.T + bias`.


class Projection:
    """Any projection can be called. One that does nothing but multiply also hands out its weights."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.is_plain = is_plain_linear(module) and not has_hooks(module)

    def __call__(self, x: Tensor) -> Tensor:
        return self.module.forward(x) if self.is_plain else self.module(x)

    def weights(self) -> Weights | None:
        """They are fetched on each call, as sharding and optimizers exchange them. See `calls_are_intercepted`."""
        if not self.is_plain:
            return None
        return parameter(self.module, "weight"), parameter(self.module, "bias")


def is_plain_linear(module: nn.Module) -> bool:
    """Fake quantisation, for one, may change all linear layers at once."""
    return (
        type(module) is nn.Linear
        and is_library_code(nn.Linear.forward)
        and _compat.is_torchs_linear(nn.functional.linear)
    )
