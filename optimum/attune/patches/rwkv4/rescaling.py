"""Undoes the division of weights that transformers carries out in a model's first forward pass in eval mode."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers.models.rwkv.modeling_rwkv import RwkvModel

from ..binding import assign

_OUTCOME = "_attune_rwkv4_rescaling"
_RESTORED = "weights that transformers had divided were multiplied back"
_ROUNDED = f"{_RESTORED}, but float16 had rounded the smallest ones: load the model again for its exact bits"
_KEPT = (
    "transformers has divided its quantised weights, which stay so: outputs are right, "
    "but load the model again before you save it or add adapters"
)


def restore_weights(model: RwkvModel, rollback: ExitStack) -> str | None:
    """What became of divided weights, in this call or an earlier one. None if there never were any."""
    if model.layers_are_rescaled:
        divided = _divided_weights(model)
        if any(hasattr(weight, "SCB") or hasattr(weight, "quant_state") for weight, _ in divided):
            return _KEPT
        for weight, factor in divided:
            _multiply(weight, factor)
            rollback.callback(_multiply, weight, 1 / factor)
        assign(model, "layers_are_rescaled", False, rollback)
        if divided:
            rounded = any(weight.dtype == torch.float16 for weight, _ in divided)
            assign(model, _OUTCOME, _ROUNDED if rounded else _RESTORED, rollback)
    return vars(model).get(_OUTCOME)


def forget_outcome(model: RwkvModel) -> None:
    vars(model).pop(_OUTCOME, None)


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
