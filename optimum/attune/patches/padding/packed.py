"""Runs a base model on one row that holds the batch's real tokens, and gives its results the batch's shape."""

from typing import Any

import numpy as np
import torch

from ...families import Family, family_of
from ...families.heads import is_causal
from ...runtime.batch import Batch, boundaries, on_device
from ...runtime.evidence import Evidence
from ...runtime.mask import Mask
from ...runtime.packing import Packing, PaddedMask, UnpackingCache, with_riders
from ...runtime.sharing import Sharing
from ..calls import has_axes, parameters_of
from ..state import Wrapper


def run_packed(
    forward: Wrapper, base: Any, inputs: dict[str, Any], batch: Batch, evidence: Evidence, recorder: Any
) -> Any:
    """`inputs` is consumed. A padded token that is kept is a query, and no key."""
    family, (rows, length) = family_of(base), batch.real.shape
    ids, given = inputs.get("input_ids"), inputs.get("position_ids")
    if ids is not None and not family.needs_ids:
        # Before packing, because hooks here are common, and NEFTune's scales its noise by the padded length.
        inputs["inputs_embeds"] = base.get_input_embeddings()(inputs.pop("input_ids"))
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    device = inputs[name].device
    numbers, kept = position_numbers(family, batch), np.flatnonzero(batch.kept)
    needs_last = follows_last_position(base.config) and numbers[kept].max() < numbers.max()
    firsts = np.arange(len(kept)) if batch.sources is None else np.flatnonzero(np.bincount(batch.sources))
    distinct = np.zeros(rows * length, bool)
    distinct[kept[firsts]] = True
    bounds = np.unique(np.searchsorted(kept, batch.bounds()))
    size, whole, sequences = (
        recorder.sizes(len(firsts), len(kept), len(bounds) - 1, batch.row_size)
        if recorder
        else (batch.row_size, 0, len(bounds))
    )
    index, count = with_riders(distinct, device, int(numbers.argmax()) if needs_last else None, size)
    riders = np.arange(len(index) - count)
    whole = whole or len(kept) + len(riders)
    if recorder or len(riders):  # They are sequences apart.
        bounds = np.append(bounds, np.linspace(len(kept), whole, sequences + 2 - len(bounds))[1:]).astype(np.int32)
    is_key = np.append(batch.real.ravel()[kept], np.ones(whole - len(kept), bool))
    table = on_device(np.stack([index, numbers[index]]).astype(np.int64), device)
    packing = Packing(table[0], rows, length, count)
    if batch.sources is not None:
        parts = (
            np.append(np.searchsorted(firsts, batch.sources), np.resize(count + riders, whole - len(kept))),
            np.append(firsts, len(kept) + riders),
            kept,
        )
        *both, places = on_device(np.concatenate(parts), device).split([len(it) for it in parts])
        batch.sharing = Sharing(*both)
        packing.shared = batch.sharing, places

    inputs.pop("attention_mask", None)
    inputs.pop("position_ids", None)
    inputs |= {key: packing.pack(x) for key, x in inputs.items() if packing.fits(x)}
    inputs["position_ids"] = table[1:2]
    if given is not None and has_axes(given):
        inputs["position_ids"] = packing.pack(given.permute(1, 2, 0)).permute(2, 0, 1)
    elif given is None and family.positions == "after the padding id":
        inputs["position_ids"] = _after_padding_id(base.config.pad_token_id, ids, table[1:2], packing)
    key_mask = None if is_key.all() else on_device(is_key[None], device)
    inputs["attention_mask"] = batch.laid_out(
        inputs[name], key_mask, boundaries(bounds, device, is_sorted=True), longest=length
    )
    if batch.built_masks is not None and not all(map(_is_plain, batch.built_masks.values())):
        inputs["attention_mask"] = {kind: PaddedMask(mask, packing) for kind, mask in batch.built_masks.items()}
    cache = None
    cache_name = "cache" if "cache" in parameters_of(base) else "past_key_values"
    if makes_cache(base, inputs):
        inputs.pop("past_key_values", None)
        cache = inputs[cache_name] = UnpackingCache(packing, base.config)
    as_tuple = inputs.get("return_dict", base.config.return_dict) is False
    inputs["return_dict"] = True
    outputs = recorder(forward, base, inputs, cache_name, cache) if recorder else forward(base, **inputs)
    restore_outputs(outputs, packing, batch, evidence)
    if outputs.get("pooler_output") is not None:
        outputs["pooler_output"] = _pooled(base, outputs.last_hidden_state)
    if cache is not None:
        outputs[cache_name] = cache.filled
    return outputs.to_tuple() if as_tuple else outputs


def restore_outputs(outputs: Any, packing: Packing, batch: Batch, evidence: Evidence, is_packed: bool = True) -> None:
    """Give each the batch's shape, with zeros that are watched at the skipped positions."""

    def restored(x: torch.Tensor) -> torch.Tensor:
        has_streams = is_packed and x.shape[:2] != (1, len(packing.index))  # as Gemma 3n has
        streams = [packing.unpack(it if is_packed else packing.pack(it)) for it in (x if has_streams else [x])]
        for it in streams:
            evidence.watch(it, batch.sides, was_skipped=True)
        return torch.stack(streams) if has_streams else streams[0]

    last = outputs.last_hidden_state
    result = outputs["last_hidden_state"] = restored(last)
    if (states := outputs.get("hidden_states")) is not None:
        outputs["hidden_states"] = tuple(result if x is last else x if x is None else restored(x) for x in states)
    if (logits := outputs.get("router_logits")) is not None:
        tokens = len(packing.index)
        outputs["router_logits"] = tuple(packing.restore(x) if tokens in x.shape[:-1] else x for x in logits)
        _watch_routers(outputs["router_logits"][-1:], batch, evidence, was_skipped=True)


def watch_padded(outputs: Any, batch: Batch, evidence: Evidence) -> None:
    if batch.sides:
        evidence.watch(outputs[0], batch.sides, was_skipped=False)
        _watch_routers(getattr(outputs, "router_logits", None) or (), batch, evidence, was_skipped=False)


def _watch_routers(logits: Any, batch: Batch, evidence: Evidence, was_skipped: bool) -> None:
    for x in logits:
        if isinstance(x, torch.Tensor) and x.shape[:-1].numel() == batch.real.size:
            evidence.watch(x, batch.sides, was_skipped, counts=False)


def _pooled(base: Any, hidden: torch.Tensor) -> torch.Tensor:
    """ALBERT's pooler is only the linear layer of one."""
    return (
        base.pooler_activation(base.pooler(hidden[:, 0]))
        if "pooler_activation" in base._modules
        else base.pooler(hidden)
    )


def _is_plain(mask: object) -> bool:
    """Whether the base model would build the same from the caller's mask."""
    return type(mask) is Mask and mask.causal and not mask.may_be_edited()


def position_numbers(family: Family, batch: Batch) -> np.ndarray:
    """Those of the rows laid end to end, as given, or as the model would count them."""
    if batch.positions is not None:
        return batch.positions.ravel()
    real = batch.real
    if family.positions == "real tokens":
        return (real.cumsum(1) * real - 1).ravel()
    return np.tile(np.arange(real.shape[1]), len(real))


def _after_padding_id(pad: int, ids: torch.Tensor | None, columns: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Tokens count on from that id, which is the position of padding itself. Embeddings do not show their padding."""
    if ids is None:
        return columns + (pad + 1)
    counts = ids != pad
    return packing.pack(counts.cumsum(1) * counts + pad)


def most_tokens(base: Any) -> int:
    """In a row, padding included, by its table of positions. RoBERTa's begins after the padding id."""
    config, family = base.config, family_of(base)
    most = getattr(config, "max_position_embeddings", None) if family.token_wise else None
    return (most or 2**30) - (config.pad_token_id + 1 if family.positions == "after the padding id" else 0)


def is_checkpointed(base: Any) -> bool:
    return base.training and vars(base).get("gradient_checkpointing", False)


def makes_cache(base: Any, inputs: dict[str, Any]) -> bool:
    if not is_causal(base.config) or (is_checkpointed(base) and torch.is_grad_enabled()):
        return False
    wanted = inputs.get("use_cache")
    return bool(getattr(base.config, "use_cache", False) if wanted is None else wanted)


def follows_last_position(config: Any) -> bool:
    """Whether the rotary frequencies depend on the batch's highest position, which a padded token may hold."""
    parameters = vars(config).get("rope_parameters") or {}
    kinds = [part.get("rope_type", "") for part in (parameters, *parameters.values()) if isinstance(part, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
