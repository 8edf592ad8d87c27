"""A call's one wait for the device, which fetches its mask, positions and labels, and the watched gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _compat
from ...families.heads import Reads, is_causal
from ...runtime.batch import Batch, read_together, restarts, starts_of
from ...runtime.evidence import Evidence
from ..calls import has_axes, is_table, passed_cache
from ..state import State
from .packed import makes_cache

EVIDENCE = "padding"
SHIFTS = "a head that scores next tokens is running"


def evidence_of(state: State) -> Evidence:
    return state.caches.get(EVIDENCE) or state.caches.setdefault(EVIDENCE, Evidence())


def unbuild_masks(inputs: dict[str, Any], batch: Batch) -> None:
    """Put the caller's mask in the place of those that a multimodal model has built of it."""
    if type(built := inputs.get("attention_mask")) is dict and batch.callers_mask is not None:
        inputs["attention_mask"], batch.built_masks = batch.callers_mask, built


def read(base: Any, state: State, inputs: dict[str, Any], tokens: Tensor, mask: Tensor | None, batch: Batch) -> None:
    """Fill `batch` in."""
    shape, positions, head = (len(tokens), tokens.shape[1]), inputs.get("position_ids"), batch.head
    positions = None if has_axes(positions) else positions
    selector = head.selector() if head is not None and mask is not None else None
    if selector is not None and not (is_table(selector, *shape) and selector.shape == shape):
        head, selector = head._replace(reads=Reads.EVERYTHING), None
    evidence = evidence_of(state)
    passes = evidence.take_pending()
    tensors = [mask, None if positions is None else positions.expand(shape), selector, *(it.largest for it in passes)]
    real, batch.positions, selected, *gradients = read_together(tensors)
    evidence.judge(passes, gradients)

    batch.real = np.ones(shape, bool) if real is None else real.astype(bool)
    batch.may_blind = not batch.real[:, 0].all()
    batch.kept = batch.real.copy() if head is None or mask is None else batch.real | head.positions(shape, selected)
    if head is None and SHIFTS in state.caches:  # It has not passed its keywords on, and so not its labels.
        batch.kept[:, :-1] |= batch.real[:, 1:]
    is_unknown_encoder = head is None and not is_causal(base.config) and not getattr(base.config, "is_decoder", False)
    if getattr(base, "pooler", None) is not None or is_unknown_encoder:
        batch.kept[:, 0] = True
    if positions is not None and batch.built_masks is None and marks_documents(base, state, inputs):
        batch.starts = starts_of(restarts(batch.real, batch.positions))


def count_miss(state: State, reason: str, inputs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        has_mask = inputs.get("attention_mask") is not None and passed_cache(inputs) is None
        (state.counters.missed if has_mask else state.counters.skipped)("padding", reason)


def marks_documents(base: Any, state: State, inputs: dict[str, Any]) -> bool:
    """Whether the call's positions may do so. An encoder with a mask has segments, which see each other."""
    if inputs.get("position_ids") is None or state.options.split_documents is False:
        return False
    return inputs.get("attention_mask") is None or is_causal(base.config)


def stock_splits(base: Any, inputs: dict[str, Any]) -> bool:
    """Whether transformers may begin a document wherever the positions do not count up by one."""
    if inputs.get("attention_mask") is not None or passed_cache(inputs) is not None or makes_cache(base, inputs):
        return False
    return _compat.STOCK_SPLITS_ENCODERS or is_causal(base.config)
