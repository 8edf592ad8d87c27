"""The `forward` of a base model that works token by token. It reads the batch once, and packs it or leaves it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _compat
from ..._pickles import stored_as
from ...backends import devices
from ...families import family_of
from ...runtime.batch import KEYWORD, Batch, boundaries, boundaries_at, can_read, restarts
from ...runtime.evidence import sides_of
from ..calls import by_name, has_axes, is_one_token, passed_cache, whole_sequences
from ..delta_rule.hybrids import sequences_reason
from ..layers.forward import fused_first
from ..state import STATE, State, Wrapper
from . import reasons
from .packed import run_packed, watch_padded
from .prefixes import find_prefixes, may_share
from .reading import count_miss, evidence_of, marks_documents, read, stock_splits, unbuild_masks
from .recorded import condition_if_recorded, recorder_for
from .recorded_batch import replayed_batch
from .rows import documents_in_rows


@stored_as("base")
def base_forward(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch = kwargs.pop(KEYWORD, None)
    if is_one_token(kwargs) or (inputs := by_name(base, args, kwargs)) is None:
        return forward(base, *args, **kwargs)
    state, batch = getattr(base, STATE), batch or Batch()
    forward = fused_first(forward, base) if base.training else forward
    unbuild_masks(inputs, batch)
    tokens: Any = whole_sequences(inputs)
    is_hybrid = _is_hybrid(type(base))
    if reason := _stock_reason(base, state, inputs, tokens) or (sequences_reason(base) if is_hybrid else None):
        count_miss(state, reason, inputs)
        return documents_in_rows(forward, base, *args, **kwargs) if is_hybrid else forward(base, *args, **kwargs)

    mask, given = inputs.get("attention_mask"), inputs.get("cu_seq_lens_q")
    if mask is not None:
        # A copy: the caller may fill theirs again before a checkpointed layer recomputes.
        mask = mask.to(tokens.device, torch.bool, copy=True)
    is_plain = batch.built_masks is None and not has_axes(inputs.get("position_ids"))
    if is_plain and given is not None and (len(tokens) == 1 or mask is None):
        return forward(base, **inputs | {"attention_mask": batch.laid_out(tokens, mask, given.to(tokens.device))})
    if not can_read(tokens) or _compat.is_transformed():
        count_miss(state, reasons.STATIC, inputs)
        if is_plain and devices.compiles_each_shape(tokens.device) and _stock_would_read(base, state, inputs):
            positions = inputs.get("position_ids") if mask is None and stock_splits(base, inputs) else None
            jumps = None if positions is None else boundaries_at(positions.expand(tokens.shape[:2]).diff() != 1)
            return forward(base, **inputs | {"attention_mask": batch.laid_out(tokens, mask, jumps)})
        if not is_plain or not marks_documents(base, state, inputs):
            return forward(base, *args, **kwargs)
        return forward(base, **_with_documents(base, state, inputs, tokens, mask, batch))

    evidence = evidence_of(state)
    foreign, plans = reasons.examined(base)  # Before the read, while the device is still busy.
    batch.plans = None if foreign else plans
    outputs = replayed_batch(forward, base, state, inputs, batch) if is_plain and not foreign else None
    if not isinstance(unrecorded := outputs, str | None):
        return outputs
    shares = not foreign and may_share(base, state, inputs, batch, plans)
    condition = None if foreign or unrecorded else condition_if_recorded(base, state, tokens.device, batch)
    read(base, state, inputs, tokens, mask, batch, tokens if shares else None)
    if batch.positions is not None and stock_splits(base, inputs) and _has_other_jumps(batch):
        state.counters.skipped("padding", reasons.NO_PADDING)
        return forward(base, *args, **kwargs)
    if len(batch.starts):
        state.counters.took("documents")
    if shares:
        find_prefixes(base, state, batch)
    if not (is_padded := not batch.real.all()):
        state.counters.skipped("padding", reasons.NO_PADDING)
        mask = None
    recorder = recorder_for(base, state, inputs, tokens, batch, foreign or unrecorded, condition)
    if is_padded or batch.repeats or batch.packs_anyway:
        if (reason := reasons.packing_reason(base, state, inputs, tokens, batch) or foreign) is None:
            batch.sides = sides_of(~batch.kept, batch.real)
            reason = reasons.reader_reason(base, state, inputs, batch, evidence) if batch.sides else None
        for path, is_offered in (("padding", is_padded), ("prefixes", batch.repeats)):
            if is_offered:
                state.counters.took(path) if reason is None else count_miss(state, reason, inputs, path)
        is_kept = recorder and not (batch.may_blind or batch.repeats or torch.is_grad_enabled())
        if reason is not None and batch.sides and is_kept and reasons.may_keep_padding(base, state):
            batch.kept, batch.sides, reason = np.ones_like(batch.kept), {}, None
        if reason is None:
            return run_packed(forward, base, inputs, batch, evidence, recorder)
        if recorder:
            state.counters.skipped("graphs", reason)
    if batch.built_masks is not None or (family_of(base).positions == "real tokens" and not len(batch.starts)):
        outputs = forward(base, *args, **kwargs)
    else:
        cu_seqlens = boundaries(batch.bounds(), tokens.device) if len(batch.starts) else None
        outputs = forward(base, **inputs | {"attention_mask": batch.laid_out(tokens, mask, cu_seqlens)})
    watch_padded(outputs, batch, evidence)
    return outputs


def _stock_would_read(base: Any, state: State, inputs: dict[str, Any]) -> bool:
    """transformers waits for the device to see whether a hybrid's mask hides anything, or whether positions jump."""
    is_hybrid = _is_hybrid(type(base))
    if is_hybrid and inputs.get("attention_mask") is not None:
        return passed_cache(inputs) is None and not marks_documents(base, state, inputs)
    is_alike = not is_hybrid or inputs.get("position_ids") is None  # Stock tells a hybrid's attention alone.
    return is_alike and family_of(base).positions == "columns" and stock_splits(base, inputs)


@torch.compiler.assume_constant_result
def _is_hybrid(kind: type) -> bool:
    return family_of(kind).hybrid


def _has_other_jumps(batch: Batch) -> bool:
    """Whether the positions jump elsewhere than between documents. What that means is up to the model."""
    return np.count_nonzero(np.diff(batch.positions) != 1) != len(batch.starts)


def _stock_reason(base: Any, state: State, inputs: dict[str, Any], tokens: Tensor | None) -> str | None:
    """Why the call goes on as it is, with its mask unread."""
    mask = inputs.get("attention_mask")
    if reason := reasons.call_reason(inputs, tokens):
        return reason
    if mask is None and has_axes(inputs.get("position_ids")):
        return reasons.NO_PADDING
    marks_nothing = mask is not None and inputs.get("position_ids") is None and inputs.get("cu_seq_lens_q") is None
    if marks_nothing and _is_hybrid(type(base)) and devices.compiles_each_shape(mask.device):  # type: ignore[union-attr]
        return reasons.mask_reason(base)  # Its mask must not reach transformers, which would read it.
    return reasons.mask_reason(base) or (reasons.idle_reason(base, state, mask) if marks_nothing else None)  # type: ignore[arg-type]


def _with_documents(
    base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, mask: Tensor | None, batch: Batch
) -> dict[str, Any]:
    """The inputs of a call that cannot be read on the host, with its documents marked on the device."""
    is_split = stock_splits(base, inputs) and not _is_hybrid(type(base))  # Stock tells only the attention.
    if is_split or passed_cache(inputs) is not None or _compat.is_transformed():
        return inputs
    begins = restarts(mask, inputs["position_ids"].expand(tokens.shape[:2]).to(tokens.device))
    return inputs | {"attention_mask": batch.laid_out(tokens, mask, boundaries_at(begins))}
