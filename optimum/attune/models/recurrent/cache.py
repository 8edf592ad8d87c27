"""The state that a recurrent model carries from one call to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LayerState = tuple[Tensor | None, ...]  # Each part has the batch first. None is the start of a text.
Shapes = Sequence[tuple[int, ...]]  # of one row's parts in one layer


@dataclass(eq=False)
class RecurrentCache:
    """Every layer's state after `tokens` tokens. A call returns a new cache and leaves the one it was given alone."""

    layers: tuple[LayerState, ...]
    tokens: int = 0

    # `generate` asks these of any cache.
    is_compileable = False
    is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """How many positions, padding included, went into this state."""
        return self.tokens

    @property
    def state(self) -> list[Tensor]:
        """The parts of the state, each with the batch axis first and the layer axis last."""
        return [_stacked(parts) for parts in zip(*self.layers, strict=True)]

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "RecurrentCache":
        layers = tuple(tuple(None if part is None else change(part) for part in layer) for layer in self.layers)
        return RecurrentCache(layers, self.tokens)


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    # Stacked along the first axis, each layer's part stays contiguous. A `device_map` spreads them over devices.
    return torch.stack([part.to(parts[0].device) for part in parts]).movedim(0, -1)


def checked_cache(given: object, shapes: Shapes, depth: int, batch: int) -> RecurrentCache:
    """A cache for `batch` rows, from a cache or a list such as `RecurrentCache.state`. One row stands for all."""
    if isinstance(given, RecurrentCache):
        if len(given.layers) != depth or len(given.layers[0]) != len(shapes):
            raise ValueError("the cache comes from a model of another kind or depth")
        _check_parts(given.layers[0], shapes, batch)
        cache = given
    elif isinstance(given, (list, tuple)):
        _check_parts(given, [(*shape, depth) for shape in shapes], batch)
        by_layer = [(None,) * depth if part is None else part.unbind(-1) for part in given]
        cache = RecurrentCache(tuple(zip(*by_layer, strict=True)))
    else:
        raise TypeError(
            f"a recurrent model takes the state or cache that it returned, got {type(given).__name__}; "
            "it has no keys and values to cache, so pass none on the first call"
        )
    return cache._mapped(lambda part: part if part.shape[0] == batch else part.expand(batch, *part.shape[1:]))


def _check_parts(parts: Sequence[object], shapes: Shapes, batch: int) -> None:
    if len(parts) != len(shapes):
        raise ValueError(f"state must have {len(shapes)} parts, got {len(parts)}")
    for index, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
        if part is None:
            continue
        if not isinstance(part, Tensor) or not part.is_floating_point():
            got = part.dtype if isinstance(part, Tensor) else type(part).__name__
            raise TypeError(f"state[{index}] must be a float tensor or None, got {got}")
        if part.shape[1:] != shape or (part.shape[0] != batch and part.shape[0] != 1):
            raise ValueError(f"state[{index}] must have shape {[batch, *shape]}, got {list(part.shape)}")
