"""For a model whose attention or recurrence needs the batch's shape: only its feed-forward blocks skip the padding."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ..._pickles import stored_as
from ...runtime.batch import KEYWORD, Batch, can_read, on_device
from ...runtime.evidence import sides_of
from ...runtime.packing import Packing, with_riders
from ..calls import by_name, is_one_token, whole_sequences
from ..state import STATE, Wrapper
from . import reasons
from .packed import restore_outputs, watch_padded
from .reading import count_miss, evidence_of, read, unbuild_masks
from .rows import documents_in_rows

# A block is given nothing but its input, so the batch cannot be handed down to it.
_packing: ContextVar[Packing | None] = ContextVar("attune_packing", default=None)


@stored_as("stack")
def stack_forward(forward: Wrapper, base: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.pop(KEYWORD, None) or Batch()
    if is_one_token(kwargs) or (inputs := by_name(base, args, kwargs)) is None:
        return forward(base, *args, **kwargs)
    # Both halves of an encoder-decoder are given the same one.
    state, batch = getattr(base, STATE), Batch(given.head and given.head.for_stack(base))
    batch.callers_mask, batch.vouched_to = given.callers_mask, given.vouched_to
    unbuild_masks(inputs, batch)
    tokens: Any = whole_sequences(inputs | {"encoder_hidden_states": None})
    mask = inputs.get("attention_mask")
    if tokens is not None and mask is None and batch.head is not None and base.training:
        mask = batch.head.implied_mask(inputs.get("input_ids"))
    reason = reasons.call_reason(inputs, tokens) or (reasons.NO_PADDING if mask is None else None)
    reason = reason or reasons.idle_reason(base, state, mask)  # type: ignore[arg-type]
    reason = reason or (None if can_read(tokens) and not _compat.is_transformed() else reasons.STATIC)
    if reason := reason or reasons.examined(base)[0]:
        count_miss(state, reason, inputs)
        return documents_in_rows(forward, base, *args, **kwargs)

    read(base, state, inputs, tokens, mask.to(tokens.device) != 0, batch)  # type: ignore[union-attr]
    if len(batch.starts) or batch.real.all():
        state.counters.skipped("padding", "its documents get a row each" if len(batch.starts) else reasons.NO_PADDING)
        return (
            documents_in_rows(forward, base, *args, **kwargs) if len(batch.starts) else forward(base, *args, **kwargs)
        )
    evidence = evidence_of(state)
    if (reason := reasons.skipping_reason(base, state, inputs, tokens, batch)) is None:
        batch.sides = sides_of(~batch.kept, batch.real)
        reason = reasons.reader_reason(base, state, inputs, batch, evidence)
    if reason:
        count_miss(state, reason, inputs)
        outputs = forward(base, *args, **kwargs)
        watch_padded(outputs, batch, evidence)
        return outputs

    state.counters.took("padding")
    index, count = with_riders(batch.kept, tokens.device)
    packing = Packing(on_device(index, tokens.device), len(tokens), tokens.shape[1], count)
    with _checkpoints_keeping(packing, base):
        outputs = _run_with(packing, forward, base, *args, **kwargs | {"return_dict": True})
    restore_outputs(outputs, packing, batch, evidence, is_packed=False)
    return outputs.to_tuple() if inputs.get("return_dict", base.config.return_dict) is False else outputs


@stored_as("feed-forward")
def block_forward(forward: Wrapper, block: Any, /, *args: Any, **kwargs: Any) -> Any:
    packing = None if torch.compiler.is_compiling() else _packing.get()
    x = args[0] if args else kwargs.get("hidden_states")
    if packing is None or not packing.fits(x) or x.ndim != 3:  # type: ignore[union-attr]
        return forward(block, *args, **kwargs)

    def packed(it: Any) -> Any:
        return packing.pack(it) if packing.fits(it) else it

    result = _run_with(None, forward, block, *map(packed, args), **{name: packed(it) for name, it in kwargs.items()})
    return (packing.restore(result[0]), *result[1:]) if isinstance(result, tuple) else packing.restore(result)


def _run_with(packing: Packing | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _packing.set(packing)
    try:
        return function(*args, **kwargs)
    finally:
        _packing.reset(token)


class _Checkpoint:
    """A layer's checkpoint function. The recomputation runs after the model's call, and must skip the same tokens."""

    def __init__(self, checkpoint: Callable[..., Any], packing: Packing) -> None:
        self.checkpoint, self.packing = checkpoint, packing

    def __call__(self, function: Callable[..., Any], /, *args: Tensor, **kwargs: Any) -> Any:
        return self.checkpoint(functools.partial(_run_with, self.packing, function), *args, **kwargs)


@contextlib.contextmanager
def _checkpoints_keeping(packing: Packing, base: nn.Module) -> Iterator[None]:
    found: dict[Any, Any] = reasons.examined(base)[1]
    if _compat.CHECKPOINT not in found:
        found[_compat.CHECKPOINT] = [it for it in base.modules() if it is not base and _compat.CHECKPOINT in vars(it)]
    layers = [vars(it) for it in (base, *found[_compat.CHECKPOINT]) if _compat.CHECKPOINT in vars(it)]
    for fields in layers:
        fields[_compat.CHECKPOINT] = _Checkpoint(fields[_compat.CHECKPOINT], packing)
    try:
        yield
    finally:
        for fields in layers:
            fields[_compat.CHECKPOINT] = fields[_compat.CHECKPOINT].checkpoint
