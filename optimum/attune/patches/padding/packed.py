"""Runs a base model on one row that holds the batch's real tokens, and gives its results the batch's shape."""

from typing import Any

import numpy as np
import torch

from ...families.heads import is_causal
from ...runtime.batch import Batch, boundaries, on_device
from ...runtime.evidence import Evidence
from ...runtime.packing import Packing, UnpackingCache
from ..calls import parameters_of
from ..state import Wrapper


def run_packed(forward: Wrapper, base: Any, inputs: dict[str, Any], batch: Batch, evidence: Evidence) -> Any:
    """`inputs` is consumed. A padded token that is kept is a query, and no key."""
    embeddings = inputs.pop("inputs_embeds", None)
    if (ids := inputs.pop("input_ids", None)) is not None:
        # Before packing, because hooks here are common, and NEFTune's scales its noise by the padded length.
        embeddings = base.get_input_embeddings()(ids)
    (rows, length), device = embeddings.shape[:2], embeddings.device
    index = np.flatnonzero(batch.kept)
    bounds = np.searchsorted(index, batch.bounds())
    numbers = np.tile(np.arange(length), rows) if batch.positions is None else batch.positions.ravel()
    is_key = batch.real.ravel()[index]
    extra = _follows_last_position(base.config) and numbers[index].max() < numbers.max()
    if extra:  # One padded token comes along, as a sequence of its own.
        index, is_key, bounds = (
            np.append(index, numbers.argmax()),
            np.append(is_key, True),
            np.append(bounds, len(index) + 1),
        )
    table = on_device(np.stack([index, numbers[index], is_key]).astype(np.int64), device)
    packing = Packing(table[0], rows, length, len(index) - extra)

    inputs["inputs_embeds"] = embeddings = packing.pack(embeddings)
    inputs["position_ids"] = table[1:2]
    key_mask = None if is_key.all() else table[2:].bool()
    inputs["attention_mask"] = batch.laid_out(embeddings, key_mask, boundaries(bounds, device), longest=length)
    if (token_types := inputs.get("token_type_ids")) is not None:
        inputs["token_type_ids"] = packing.pack(token_types)
    cache = None
    cache_name = "cache" if "cache" in parameters_of(base) else "past_key_values"
    if makes_cache(base, inputs):
        inputs.pop("past_key_values", None)
        cache = inputs[cache_name] = UnpackingCache(packing, base.config)
    as_tuple = inputs.get("return_dict", base.config.return_dict) is False
    outputs = forward(base, **{**inputs, "return_dict": True})

    def unpacked(x: torch.Tensor) -> torch.Tensor:
        evidence.watch(x := packing.unpack(x), batch.sides, was_skipped=True)
        return x

    last = outputs.last_hidden_state
    result = outputs["last_hidden_state"] = unpacked(last)
    if (states := outputs.get("hidden_states")) is not None:
        outputs["hidden_states"] = tuple(result if x is last else x if x is None else unpacked(x) for x in states)
    if (logits := outputs.get("router_logits")) is not None:  # [tokens, experts]
        outputs["router_logits"] = tuple(packing.unpack(x[None]).flatten(0, 1) for x in logits)
    if outputs.get("pooler_output") is not None:
        outputs["pooler_output"] = base.pooler(result)
    if cache is not None:
        outputs[cache_name] = cache.filled
    return outputs.to_tuple() if as_tuple else outputs


def makes_cache(base: Any, inputs: dict[str, Any]) -> bool:
    if not is_causal(base.config) or (base.training and base.gradient_checkpointing and torch.is_grad_enabled()):
        return False
    wanted = inputs.get("use_cache")
    return bool(base.config.use_cache if wanted is None else wanted)


def _follows_last_position(config: Any) -> bool:
    """Whether the rotary frequencies depend on the batch's highest position, which a padded token may hold."""
    parameters = vars(config).get("rope_parameters") or {}
    kinds = [part.get("rope_type", "") for part in (parameters, *parameters.values()) if isinstance(part, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
