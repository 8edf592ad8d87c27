"""Runs a model's layers on real tokens only, and keeps packed documents apart."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ...families import family_of, feed_forward_blocks
from ...families.heads import Reads, is_causal, reads_of
from ...runtime import graphs
from ..calls import parameters_of
from ..delta_rule import hybrids
from ..delta_rule.sequences import hand_sequences_down
from ..foreign import is_stock_class, namespace_of
from ..patcher import REPLACED, Patcher
from .feed_forward import block_forward, stack_forward
from .forward import base_forward
from .head import head_forward, relay_forward, stacks_of
from .reading import EVIDENCE
from .reasons import OFF, model_reason
from .recorded import STACKS
from .rows import documents_in_rows

_WRAPPERS = {"layers": base_forward, "feed-forward blocks": stack_forward, None: documents_in_rows}
_RECURRENT = "padding stays out of its state, but its layers still run on it"
_ON_EVIDENCE = ", once it is known that nothing reads the padding"


def skip_padding(patcher: Patcher) -> None:
    for base in _text_stacks(patcher):
        reason = REPLACED if not patcher.can_wrap(base) else model_reason(base)
        skips = family_of(base).skips
        if patcher.can_wrap(base):
            patcher.wrap(base, _WRAPPERS[skips])
            if family_of(base).hybrid:
                patcher.wrap(base, hand_sequences_down)
                patcher.state(base).settings[hybrids.REASON] = hybrids.unpatched_reason(base)
            for block in filter(patcher.can_wrap, feed_forward_blocks(base) if skips == "feed-forward blocks" else ()):
                patcher.wrap(block, block_forward)
            if patcher.asked.skip_padding:
                patcher.state(base).caches.pop(EVIDENCE, None)  # The user vouches anew.
        outside = _wrap_owners(patcher, base)
        options = patcher.options(base)
        reason = OFF if options.skip_padding is False else reason or outside
        done = f"runs its {skips} on real tokens only" + ("" if options.skip_padding else _ON_EVIDENCE)
        patcher.report("padding", base, reason is None, reason or done)
        reason = reason or _graphs_reason(patcher, base)
        patcher.report(
            "graphs", base, reason is None, reason or "on cuda, replays its layers where the host is the limit"
        )
        if is_causal(base.config) and not _is_half(patcher, base):
            reason = "split_documents is off" if options.split_documents is False else None
            reason = reason or (None if patcher.can_wrap(base) else REPLACED)
            patcher.report("documents", base, not reason, reason or "keeps those of a packed batch apart")
    patcher.report_absence("documents", "holds no causal model that takes position_ids")
    patcher.report_absence("graphs", "holds no model whose layers run on a packed row")
    is_recurrent = any(_is_recurrent(it) for it in patcher.each(PreTrainedModel))
    patcher.report_absence("padding", _RECURRENT if is_recurrent else "holds no model that is verified to skip padding")


def _graphs_reason(patcher: Patcher, base: Any) -> str | None:
    """`graph_layers=False` also frees what was recorded."""
    if patcher.options(base).graph_layers is False:
        patcher.state(base).caches.pop(STACKS, None)
        return "graph_layers is off"
    if not family_of(base).token_wise:
        return "its layers do not run on a packed row"
    return None if graphs.some_device_may_replay() else "this machine has no device that replays graphs"


def _text_stacks(patcher: Patcher) -> list[Any]:
    """The innermost models that take tokens, but for recurrent ones and the halves of an unverified encoder-decoder."""
    takes = [it for it in patcher.each(PreTrainedModel) if {"input_ids", "inputs_embeds"} <= set(parameters_of(it))]
    around = {it for model in takes for it in patcher.ancestors(model)}
    return [
        model
        for model in takes
        if model not in around and model.base_model is model and not _is_recurrent(model)
        if family_of(model).skips == "feed-forward blocks" or not _is_half(patcher, model)
    ]


def _is_recurrent(model: Any) -> bool:
    return model.config.model_type == "rwkv" or type(model).__module__.startswith("optimum.attune.")


def _is_half(patcher: Patcher, model: nn.Module) -> bool:
    configs = (getattr(it, "config", None) for it in (model, *patcher.ancestors(model)))
    return any(getattr(it, "is_encoder_decoder", False) for it in configs)


def _wrap_owners(patcher: Patcher, base: Any) -> str | None:
    """Wraps the head around the base, and a multimodal model between the two. Returns why they need the padding."""
    owners: list[Any] = [it for it in patcher.ancestors(base) if isinstance(it, PreTrainedModel)]
    inner, reason = base, None
    if owners and type(owners[0].config) is not type(base.config) and reads_of(owners[0]) is None:
        inner = owners.pop(0)
        relays = family_of(inner).relays and family_of(base).skips and inner.get_decoder() is base
        names = namespace_of(type(inner)) if is_stock_class(type(inner)) else {}
        builds_masks = "create_masks_for_generate" in names
        if patcher.can_wrap(inner):
            if builds_masks or ("create_causal_mask" in names and not family_of(base).token_wise):
                patcher.wrap(inner, documents_in_rows)
            if relays:
                patcher.wrap(inner, relay_forward)
        if builds_masks and not relays:
            reason = f"{type(inner).__name__} builds the masks itself"
    for head in owners[:2]:
        reads = reads_of(head)
        if reads is not None and inner in stacks_of(head) and family_of(base).skips and patcher.can_wrap(head):
            patcher.wrap(head, head_forward)
        if reads is Reads.EVERYTHING:
            reason = f"{type(head).__name__} reads padded positions"
    return reason
