"""Runs a base model on one row that holds the batch's real tokens, and gives its results the batch's shape."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache

from ..attention.layout import Layout
from .survey import Survey, boundaries, on_device


class Packing:
    """Moves tensors between `[B, T, ...]` and `[1, N, ...]`."""

    def __init__(self, index: Tensor, batch: int, length: int) -> None:
        self.index = index  # [N], into the rows laid end to end
        self.batch = batch
        self.length = length

    def pack(self, x: Tensor) -> Tensor:
        rows = x.expand(self.batch, self.length, *x.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.index.to(x.device))[None]

    def unpack(self, x: Tensor) -> Tensor:
        # Padding repeats a real token: code that normalises each token before it masks would get NaN from zeros.
        rows = x.detach()[0, :1].expand(self.batch * self.length, *x.shape[2:]).contiguous()
        return rows.index_copy_(0, self.index.to(x.device), x.squeeze(0)).unflatten(0, (self.batch, self.length))


class _Recorder(DynamicCache):
    """Leaves the layers their packed keys and values, and fills the cache that the caller gets with unpacked ones."""

    def __init__(self, packing: Packing, config: Any) -> None:
        super().__init__()
        self.packing = packing
        self.filled = DynamicCache(config=config)

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        padded_keys, padded_values = (self.packing.unpack(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self.filled.update(padded_keys, padded_values, layer_idx)
        return keys, values


def run_packed(
    base: Any,
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    found: Survey,
    starts: np.ndarray,
    cache_name: str | None,
) -> Any:
    """`inputs` is consumed. `cache_name` is the argument that takes a cache, if the call is to return one."""
    embeddings = inputs.pop("inputs_embeds", None)
    if (ids := inputs.pop("input_ids", None)) is not None:
        # Before packing, because hooks here are common, and NEFTune's scales its noise by the padded length.
        embeddings = base.get_input_embeddings()(ids)
    (batch, length), device = embeddings.shape[:2], embeddings.device
    index, positions, bounds = _plan(found, starts, _follows_last_position(base.config))
    index_and_positions = on_device(np.stack([index, positions]), device)
    packing = Packing(index_and_positions[0], batch, length)

    embeddings = packing.pack(embeddings)
    inputs["inputs_embeds"] = embeddings
    inputs["position_ids"] = index_and_positions[1:]
    inputs["attention_mask"] = Layout(embeddings, None, boundaries(bounds, device), longest=length)
    if (token_types := inputs.get("token_type_ids")) is not None:
        inputs["token_type_ids"] = packing.pack(token_types)
    recorder = None
    if cache_name is not None:
        inputs.pop("past_key_values", None)
        recorder = inputs[cache_name] = _Recorder(packing, base.config)
    as_tuple = inputs.get("return_dict", base.config.return_dict) is False
    outputs = forward(base, **{**inputs, "return_dict": True})

    last = outputs.last_hidden_state
    unpacked = outputs["last_hidden_state"] = packing.unpack(last)
    if (states := outputs.get("hidden_states")) is not None:
        outputs["hidden_states"] = tuple(
            unpacked if x is last else x if x is None else packing.unpack(x) for x in states
        )
    if outputs.get("pooler_output") is not None:
        outputs["pooler_output"] = base.pooler(unpacked)
    if recorder is not None:
        outputs[cache_name] = recorder.filled
    return outputs.to_tuple() if as_tuple else outputs


def _plan(found: Survey, starts: np.ndarray, keeps_last_position: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tokens to keep, their positions as the padded batch numbers them, and the sequences' bounds."""
    real: Any = found.real
    batch, length = real.shape
    index = np.flatnonzero(real)
    bounds = np.searchsorted(index, np.concatenate([np.arange(batch + 1) * length, starts]))
    positions = np.tile(np.arange(length), batch) if found.positions is None else found.positions.ravel()
    if keeps_last_position and positions[index].max() < positions.max():
        index = np.append(index, positions.argmax())  # One padded token comes along, as a sequence of its own.
        bounds = np.append(bounds, len(index))
    return index, positions[index].astype(np.int64), bounds


def _follows_last_position(config: Any) -> bool:
    """Whether the rotary frequencies depend on the batch's highest position, which a padded token may hold."""
    parameters = vars(config).get("rope_parameters") or {}
    kinds = [part.get("rope_type", "") for part in (parameters, *parameters.values()) if isinstance(part, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
