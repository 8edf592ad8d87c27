"""The `forward` of a base model that works token by token. It reads the batch once, and packs it or leaves it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ... import _compat
from ..._pickles import stored_as
from ...families.heads import Reads, is_causal
from ...runtime.batch import KEYWORD, Batch, boundaries, boundaries_at, can_read, read_together, restarts, starts_of
from ...runtime.evidence import Evidence, sides_of
from ..calls import by_name, is_one_token, is_table, passed_cache, whole_sequences
from ..state import STATE, State, Wrapper
from . import reasons
from .packed import makes_cache, run_packed

EVIDENCE = "padding"


@stored_as("base")
def base_forward(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch = kwargs.pop(KEYWORD, None)
    if is_one_token(kwargs) or (inputs := by_name(base, args, kwargs)) is None:
        return forward(base, *args, **kwargs)
    state, batch = getattr(base, STATE), batch or Batch()
    tokens: Any = whole_sequences(inputs)
    if reason := _stock_reason(base, state, inputs, tokens):
        _count(state, reason, inputs)
        return forward(base, *args, **kwargs)

    mask, given = inputs.get("attention_mask"), inputs.get("cu_seq_lens_q")
    if mask is not None:
        # A copy: the caller may fill theirs again before a checkpointed layer recomputes.
        mask = mask.to(tokens.device, torch.bool, copy=True)
    if given is not None and (len(tokens) == 1 or mask is None):
        return forward(base, **inputs | {"attention_mask": batch.laid_out(tokens, mask, given.to(tokens.device))})
    if not can_read(tokens) or _compat.is_transformed():
        _count(state, reasons.STATIC, inputs)
        return forward(base, **_with_documents(base, state, inputs, tokens, mask, batch))

    evidence = state.caches.get(EVIDENCE) or state.caches.setdefault(EVIDENCE, Evidence())
    foreign, plans = reasons.examined(base)  # Before the read, while the device is still busy.
    batch.plans = None if foreign else plans
    _read(base, state, inputs, tokens, mask, batch, evidence)
    if batch.real.all():
        state.counters.skipped("padding", "the batch has no padding")
        mask = None
    elif (reason := reasons.packing_reason(base, state, inputs, tokens, batch) or foreign) is None:
        batch.sides = sides_of(~batch.kept, batch.real)
        if (reason := reasons.reader_reason(base, state, inputs, batch, evidence)) is None:
            state.counters.took("padding")
            return run_packed(forward, base, inputs, batch, evidence)
    if reason:
        _count(state, reason, inputs)
    cu_seqlens = boundaries(batch.bounds(), tokens.device) if len(batch.starts) else None
    outputs = forward(base, **inputs | {"attention_mask": batch.laid_out(tokens, mask, cu_seqlens)})
    if batch.sides:
        evidence.watch(outputs[0], batch.sides, was_skipped=False)
    return outputs


def _stock_reason(base: Any, state: State, inputs: dict[str, Any], tokens: Tensor | None) -> str | None:
    """Why the call goes on as it is, with its mask unread."""
    cache, mask = passed_cache(inputs), inputs.get("attention_mask")
    if tokens is None or (cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0)):
        return "the call continues a cache, or has a mask of another shape"
    marks_nothing = mask is not None and inputs.get("position_ids") is None and inputs.get("cu_seq_lens_q") is None
    return reasons.mask_reason(base) or (reasons.idle_reason(base, state, mask) if marks_nothing else None)  # type: ignore[arg-type]


def _with_documents(
    base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, mask: Tensor | None, batch: Batch
) -> dict[str, Any]:
    """The inputs of a call that cannot be read on the host, with its documents marked on the device."""
    if not _marks_documents(base, state, inputs) or _stock_splits(base, inputs):
        return inputs
    if passed_cache(inputs) is not None or _compat.is_transformed():
        return inputs
    begins = restarts(mask, inputs["position_ids"].expand(tokens.shape[:2]).to(tokens.device))
    return inputs | {"attention_mask": batch.laid_out(tokens, mask, boundaries_at(begins))}


def _read(
    base: Any,
    state: State,
    inputs: dict[str, Any],
    tokens: Tensor,
    mask: Tensor | None,
    batch: Batch,
    evidence: Evidence,
) -> None:
    """Fill `batch` in. This is the call's one wait for the device, and also fetches the gradients that were watched."""
    shape, positions, head = (len(tokens), tokens.shape[1]), inputs.get("position_ids"), batch.head
    selector = head.selector() if head is not None and mask is not None else None
    if selector is not None and not (is_table(selector, *shape) and selector.shape == shape):
        head, selector = head._replace(reads=Reads.EVERYTHING), None
    passes = evidence.take_pending()
    tensors = [mask, None if positions is None else positions.expand(shape), selector, *(it.largest for it in passes)]
    real, batch.positions, selected, *gradients = read_together(tensors)
    evidence.judge(passes, gradients)

    batch.real = np.ones(shape, bool) if real is None else real.astype(bool)
    batch.may_blind = not batch.real[:, 0].all()
    batch.kept = batch.real.copy() if head is None or mask is None else batch.real | head.positions(shape, selected)
    if getattr(base, "pooler", None) is not None or (head is None and not is_causal(base.config)):
        batch.kept[:, 0] = True
    if positions is not None and _stock_splits(base, inputs):
        batch.starts = starts_of(np.diff(batch.positions) != 1)
    elif _marks_documents(base, state, inputs):
        batch.starts = starts_of(restarts(batch.real, batch.positions))
    if len(batch.starts):
        state.counters.took("documents")


def _count(state: State, reason: str, inputs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        has_mask = inputs.get("attention_mask") is not None and passed_cache(inputs) is None
        (state.counters.missed if has_mask else state.counters.skipped)("padding", reason)


def _marks_documents(base: Any, state: State, inputs: dict[str, Any]) -> bool:
    """Whether the call's positions may do so. An encoder with a mask has segments, which see each other."""
    if inputs.get("position_ids") is None or state.options.split_documents is False:
        return False
    return inputs.get("attention_mask") is None or is_causal(base.config)


def _stock_splits(base: Any, inputs: dict[str, Any]) -> bool:
    """Whether transformers would begin a document wherever the positions do not count up by one."""
    if inputs.get("attention_mask") is not None or passed_cache(inputs) is not None or makes_cache(base, inputs):
        return False
    return _compat.STOCK_SPLITS_ENCODERS or is_causal(base.config)
