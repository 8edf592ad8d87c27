"""Undoes the division of weights that transformers carries out in a model's first forward pass in eval mode."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.rwkv.modeling_rwkv import RwkvModel

from ..patcher import Patcher

_RESTORED = "weights that transformers had divided were multiplied back"
_ROUNDED = f"{_RESTORED}, but float16 had rounded the smallest ones: load the model again for its exact bits"
_KEPT = (
    "transformers has divided its quantised weights, which stay so: outputs are right, "
    "but load the model again before you save it or add adapters"
)


def restore_weights(patcher: Patcher, model: RwkvModel) -> str | None:
    """What became of divided weights. None if there are none."""
    if not model.layers_are_rescaled:
        return None
    divided = _divided_weights(model)
    if any(hasattr(weight, "SCB") or hasattr(weight, "quant_state") for weight, _ in divided):
        return _KEPT
    for weight, factor in divided:
        _multiply(weight, factor)
        patcher.undo.callback(_multiply, weight, 1 / factor)
    model.layers_are_rescaled = False
    if not divided:
        return None
    return _ROUNDED if any(weight.dtype == torch.float16 for weight, _ in divided) else _RESTORED


def _divided_weights(model: Any) -> list[tuple[Tensor, float]]:
    period = model.config.rescale_every
    return [
        (projection.weight, 2.0 ** (index // period))
        for index, block in enumerate(model.blocks)
        if 0 < period <= index
        for projection in (block.attention.output, block.feed_forward.value)
    ]


def _multiply(weight: Tensor, factor: float) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.mul_(factor)
