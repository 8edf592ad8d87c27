"""Runs a model's layers on real tokens only, and keeps packed documents apart."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...families import family_of
from ...families.heads import Reads, is_causal, reads_of
from ..calls import parameters_of
from ..foreign import is_stock_class, namespace_of
from ..patcher import REPLACED, Patcher
from .forward import EVIDENCE, base_forward
from .head import head_forward
from .reasons import OFF, model_reason
from .rows import documents_in_rows

_ON_EVIDENCE = "runs its layers on real tokens only, once it is known that nothing reads the padding"


def skip_padding(patcher: Patcher) -> None:
    for base in _text_stacks(patcher):
        reason = REPLACED if not patcher.can_wrap(base) else model_reason(base)
        if patcher.can_wrap(base):
            patcher.wrap(base, base_forward if family_of(base).token_wise else documents_in_rows)
            if patcher.asked.skip_padding:
                patcher.state(base).caches.pop(EVIDENCE, None)  # The user vouches anew.
        owner = next((it for it in patcher.ancestors(base) if isinstance(it, PreTrainedModel)), None)
        outside = None if owner is None else _owner_reason(patcher, owner, base)
        options = patcher.options(base)
        reason = OFF if options.skip_padding is False else reason or outside
        done = "runs its layers on real tokens only" if options.skip_padding else _ON_EVIDENCE
        patcher.report("padding", base, reason is None, reason or done)
        if is_causal(base.config):
            reason = "split_documents is off" if options.split_documents is False else None
            reason = reason or (None if patcher.can_wrap(base) else REPLACED)
            patcher.report("documents", base, not reason, reason or "keeps those of a packed batch apart")
    patcher.report_absence("padding", "holds no model that is verified to skip padding")


def _text_stacks(patcher: Patcher) -> list[Any]:
    """The innermost models that take tokens, but for the halves of an encoder-decoder, and our own."""
    takes = [it for it in patcher.each(PreTrainedModel) if {"input_ids", "inputs_embeds"} <= set(parameters_of(it))]
    around = {it for model in takes for it in patcher.ancestors(model)}
    return [
        model
        for model in takes
        if model not in around and not type(model).__module__.startswith("optimum.attune.")
        if not any(
            getattr(getattr(it, "config", None), "is_encoder_decoder", False)
            for it in (model, *patcher.ancestors(model))
        )
        if model.base_model is model and model.config.model_type != "rwkv"
    ]


def _owner_reason(patcher: Patcher, owner: Any, base: nn.Module) -> str | None:
    """Wraps the model around the base, if that is a known head."""
    reads = reads_of(owner)
    is_head = reads is not None and base in owner.children() and family_of(base).token_wise
    if is_head and patcher.can_wrap(owner) and patcher.can_wrap(base):
        patcher.wrap(owner, head_forward)
    elif (
        _mask_reason(owner, base)
        and patcher.can_wrap(owner)
        and documents_in_rows not in patcher.state(owner).wrappers.get("forward", ())
    ):
        patcher.wrap(owner, documents_in_rows)
    if reads is Reads.EVERYTHING:
        return f"{type(owner).__name__} reads padded positions"
    return _mask_reason(owner, base)


def _mask_reason(owner: Any, base: Any) -> str | None:
    is_composite = type(owner.config) is not type(base.config) and is_stock_class(type(owner))
    if is_composite and "create_causal_mask" in namespace_of(type(owner)):
        return f"{type(owner).__name__} builds the masks itself"
    return None
