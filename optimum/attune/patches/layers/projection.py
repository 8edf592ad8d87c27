"""A linear layer as the fused operations see it, whether it is plain, adapted or quantised."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ... import _compat
from ..foreign import is_library_code


class LowRank(NamedTuple):
    """An adapter, which adds `scale * up(down(dropout(x)))`."""

    down: Any
    up: Any
    dropout: nn.Module
    scale: float


class Adapted(NamedTuple):
    base: nn.Module
    adapters: tuple[LowRank, ...]  # those that are active now


# `integrations` fills these.
ADAPTER_READERS: list[Callable[[nn.Module], Adapted | None]] = []
WEIGHT_READERS: list[Callable[[nn.Module], Callable[[], Tensor] | None]] = []


def adapted(module: nn.Module) -> Adapted | None:
    return next(filter(None, (read(module) for read in ADAPTER_READERS)), None)


def dequantiser(module: nn.Module) -> Callable[[], Tensor] | None:
    """For a linear layer that only multiplies by a quantised weight, what gives that weight."""
    return next(filter(None, (read(module) for read in WEIGHT_READERS)), None)


def terms_of(module: Any, x: Tensor) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
    """A linear layer's result, adapted or not, as a sum of products `input @ weight.T` and of biases."""
    base: Any
    base, adapters = (type(module) is not nn.Linear and adapted(module)) or (module, ())
    terms = [(x, base.weight)]
    for down, up, dropout, scale in adapters:
        terms.append((down(dropout(x.to(down.weight.dtype))) * scale, up.weight))
    return terms, [] if base.bias is None else [base.bias]


def is_plain_linear(module: nn.Module) -> bool:
    """Fake quantisation, for one, may change all linear layers at once."""
    return (
        type(module) is nn.Linear
        and is_library_code(nn.Linear.forward)
        and _compat.is_torchs_linear(nn.functional.linear)
    )
