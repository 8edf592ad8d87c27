"""A head tells its base model which positions it is going to read."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from ... import _compat
from ..._pickles import stored_as
from ...families import family_of
from ...families.heads import HeadCall, Reads, reads_of
from ...runtime.batch import KEYWORD, Batch
from ..calls import by_name, is_one_token, parameters_of
from ..foreign import PASSIVE, has_hooks, is_library_code, is_stock_class, is_stock_file, mixing_reason
from ..methods import is_ours, slot_of
from ..snapshot import remembered
from ..state import Wrapper, state_of
from .feed_forward import stack_forward
from .forward import base_forward
from .reading import SHIFTS

LOSS_FILES = (vars(loss_utils), loss_utils.LOSS_MAPPING)


@stored_as("head")
def head_forward(forward: Wrapper, head: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_one_token(kwargs) or torch.compiler.is_compiling():
        return forward(head, *args, **kwargs)
    reads, doubt = what_head_reads(head)
    if reads is None or (inputs := by_name(head, args, kwargs)) is None:
        return forward(head, *args, **kwargs)
    batch = Batch()
    if all(map(takes_batch, stacks_of(head))):
        needs_pad = reads in (Reads.LAST_TOKEN, Reads.TARGETS)
        pad = getattr(head.config.get_text_config(), "pad_token_id", None) if needs_pad else None
        batch = kwargs[KEYWORD] = Batch(HeadCall(reads, inputs, pad, doubt))
    shifts = reads is Reads.NEXT_TOKENS and inputs.get("labels") is not None
    caches = getattr(state_of(head.get_decoder()) if shifts else None, "caches", {})
    caches[SHIFTS] = True
    try:
        outputs = forward(head, *args, **kwargs)
    finally:
        caches.pop(SHIFTS, None)
    return _handed_out(outputs, batch) if batch.vouched_to and torch.is_grad_enabled() else outputs


def what_head_reads(head: Any) -> tuple[Reads | None, str | None]:
    return remembered(head, _examine, outside_base, LOSS_FILES)


def _handed_out(outputs: Any, batch: Batch) -> Any:
    """Its results for each position can be read where they were skipped."""
    if isinstance(outputs, tuple):
        return tuple(_watched(it, batch) for it in outputs)
    for name in list(outputs):
        outputs[name] = _watched(outputs[name], batch)
    return outputs


def _watched(x: Any, batch: Batch, least_axes: int = 3) -> Any:
    if type(x) is tuple:
        return tuple(_watched(it, batch, 2) for it in x)
    for evidence in batch.vouched_to if isinstance(x, Tensor) and x.requires_grad and x.ndim >= least_axes else ():
        x = evidence.handed_out(x)
    return x


@stored_as("relay")
def relay_forward(forward: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a multimodal model. It may build its text model's masks, which then cannot tell where the padding is."""
    batch = kwargs.pop(KEYWORD, None) or Batch()
    inputs = None if is_one_token(kwargs) or torch.compiler.is_compiling() else by_name(model, args, kwargs)
    if inputs is None or not takes_batch(model.get_decoder()) or not is_library_code(type(model).forward):
        return forward(model, *args, **kwargs)
    if isinstance(mask := inputs.get("attention_mask"), Tensor) and mask.ndim == 2:
        batch.callers_mask = mask
    if batch.head is not None and has_hooks(model, PASSIVE):
        batch.head = batch.head._replace(doubt=f"{type(model).__name__} has a hook or a replaced forward")
    return forward(model, *args, **kwargs, **{KEYWORD: batch})


def takes_batch(model: Any) -> bool:
    """Whether a call of it comes to a function that takes our keyword out."""
    wrappers = () if (state := state_of(model)) is None else state.wrappers.get("forward", ())
    is_wrapped = base_forward in wrappers or stack_forward in wrappers or relay_forward in wrappers
    return is_wrapped and is_ours(vars(model).get(slot_of(model, "forward")))


def stacks_of(head: Any) -> list[Any]:
    """The models whose tokens the head has a say in. A few heads go past their base, to the decoder that it holds."""
    base = head._modules.get("model", head) if head.base_model is head else head.base_model
    parts = base._modules
    if "decoder" in parts and (len(parts) == 1 or "encoder" in parts):
        halves = (parts[name] for name in ("encoder", "decoder") if name in parts)
        return [it for it in halves if "input_ids" in parameters_of(it)]
    return [base]


def outside_base(head: Any) -> list[nn.Module]:
    outside, stacks = [head], stacks_of(head)
    for module in outside:  # It grows as it is walked.
        outside += (it for it in module.children() if it not in stacks and not _is_audio_encoder(head, it))
    embeddings = head.get_input_embeddings() if head.config.is_encoder_decoder else None
    return [it for it in outside[1:] if it is not embeddings]


def _is_audio_encoder(head: Any, module: nn.Module) -> bool:
    return head.config.is_encoder_decoder and module is head.base_model._modules.get("encoder")


def has_stock_loss(head: Any) -> bool:
    if _compat.OWN_LOSS in vars(head) or type(head).loss_function is not PreTrainedModel.loss_function:
        return False
    function = loss_utils.LOSS_MAPPING.get(getattr(head, "loss_type", ""), loss_utils.LOSS_MAPPING["ForCausalLM"])
    if reads_of(head) is Reads.NEXT_TOKENS and function is not loss_utils.ForCausalLMLoss:
        return False
    return all(map(is_library_code, (function, nn.functional.cross_entropy))) and is_stock_file(vars(loss_utils))


def _examine(head: Any) -> tuple[Reads | None, str | None]:
    """What the head reads, and why that may not be all."""
    if not is_stock_class(type(head)) or not has_stock_loss(head):
        return None, None  # Our keyword would reach code that may not take it.
    reads = reads_of(head)
    if has_hooks(head, PASSIVE):
        return reads, f"{type(head).__name__} has a hook or a replaced forward"
    return reads, mixing_reason(outside_base(head), family_of(head).package)
