"""Converts between transformers' state, which has the layers on its last axis, and what one block is handed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.models.rwkv.modeling_rwkv import RwkvModel

from ...models.recurrent.layout import Layout

# The last inputs of the feed-forward and attention layers, then numerator, denominator and maximum. Each is [B, C].
LayerState = tuple[Tensor | None, ...]
EMPTY: LayerState = (None,) * 5


class Carry(NamedTuple):
    """Goes through a block as its `state`, the one argument that a block hands to both of its layers."""

    tensors: LayerState = EMPTY
    wanted: bool = False  # whether the new state is returned
    layout: Layout = Layout()
    cu_seqlens: Tensor | None = None  # of `layout.starts`, over the rows laid end to end
    scale: float = 1.0  # for the layers' outputs
    backend: str | None = None

    def holding(self, tensors: LayerState) -> "Carry":
        return Carry(tensors, *self[1:])


def split_state(state: Sequence[Tensor], model: RwkvModel, batch: int) -> list[LayerState]:
    """One state for each block. A state with one row serves the whole batch."""
    config, layers = model.config, len(model.blocks)
    if not isinstance(state, (list, tuple, torch.nn.ParameterList)) or len(state) != len(EMPTY):
        found = f"{len(state)} items" if isinstance(state, (list, tuple)) else type(state).__name__
        raise ValueError(f"state must be a list of five tensors, as the model returns it, got {found}")
    parts = []
    for index, part in enumerate(state):
        width = config.hidden_size if index < 2 else config.attention_hidden_size or config.hidden_size
        if not isinstance(part, Tensor) or part.shape[1:] != (width, layers) or part.shape[0] not in (1, batch):
            found = str(list(part.shape)) if isinstance(part, Tensor) else type(part).__name__
            raise ValueError(
                f"state[{index}] must have shape [batch or 1, channels, layers] = {[batch, width, layers]}, got {found}"
            )
        # One transposing copy here spares the kernels a copy in every layer.
        parts.append(part.permute(2, 0, 1).expand(layers, batch, width).contiguous().unbind(0))
    return list(zip(*parts, strict=True))


def join_state(layers: list[LayerState], device: torch.device) -> list[Tensor]:
    """The blocks' states, which a `device_map` may have left on several devices, as five `[B, C, L]` tensors."""
    return [torch.stack([tensor.to(device) for tensor in part], dim=2) for part in zip(*layers, strict=True)]
