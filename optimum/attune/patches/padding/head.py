"""A head tells its base model which positions it is going to read."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from ... import _compat
from ..._pickles import stored_as
from ...families import family_of
from ...families.heads import HeadCall, Reads, reads_of
from ...runtime.batch import KEYWORD, Batch
from ..calls import by_name, is_one_token
from ..foreign import PASSIVE, has_hooks, is_library_code, is_stock_class, is_stock_file, mixing_reason
from ..methods import is_ours, slot_of
from ..snapshot import remembered
from ..state import Wrapper, state_of
from .forward import base_forward

LOSS_FILES = (vars(loss_utils), loss_utils.LOSS_MAPPING)


@stored_as("head")
def head_forward(forward: Wrapper, head: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_one_token(kwargs) and not torch.compiler.is_compiling() and _takes_batch(head.base_model):
        reads, doubt = remembered(head, _examine, outside_base, LOSS_FILES)
        if reads is not None and (inputs := by_name(head, args, kwargs)) is not None:
            pad = head.config.get_text_config().pad_token_id if reads is Reads.LAST_TOKEN else None
            kwargs[KEYWORD] = Batch(HeadCall(reads, inputs, pad, doubt))
    return forward(head, *args, **kwargs)


def outside_base(head: Any) -> list[nn.Module]:
    return [part for child in head.children() if child is not head.base_model for part in child.modules()]


def has_stock_loss(head: Any) -> bool:
    if _compat.OWN_LOSS in vars(head) or type(head).loss_function is not PreTrainedModel.loss_function:
        return False
    function = loss_utils.LOSS_MAPPING.get(getattr(head, "loss_type", ""), loss_utils.LOSS_MAPPING["ForCausalLM"])
    if reads_of(head) is Reads.NEXT_TOKENS and function is not loss_utils.ForCausalLMLoss:
        return False
    return all(map(is_library_code, (function, nn.functional.cross_entropy))) and is_stock_file(vars(loss_utils))


def _takes_batch(base: nn.Module) -> bool:
    state = state_of(base)
    return (
        state is not None
        and base_forward in state.wrappers.get("forward", ())
        and is_ours(vars(base).get(slot_of(base, "forward")))
    )


def _examine(head: Any) -> tuple[Reads | None, str | None]:
    """What the head reads, and why that may not be all."""
    if not is_stock_class(type(head)) or not has_stock_loss(head):
        return None, None  # Our keyword would reach code that may not take it.
    reads = reads_of(head)
    if has_hooks(head, PASSIVE):
        return reads, f"{type(head).__name__} has a hook or a replaced forward"
    return reads, mixing_reason(outside_base(head), family_of(head).package)
