"""For devices that compile every shape, as Gaudi does: few shapes, and graph ends for lazy mode.

It is applied only on a machine that may have such a device, and acts only while the model is on one.
"""

from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...backends import devices
from ...families import family_of
from ..generation import wrap_generate
from ..padding.reasons import model_reason
from ..patcher import Patcher
from .buckets import in_buckets
from .generation import generate
from .graph_ends import between_graph_ends
from .steps import is_recurrent_base, unsupported_reason


def keep_shapes_static(patcher: Patcher) -> None:
    covered: set[nn.Module] = set()
    for model in patcher.each(PreTrainedModel) if devices.some_device_may_compile_each_shape() else ():
        # Wrappers and heads call `forward` in their own ways, but all of them call the base model.
        if model.base_model is model and model not in covered and patcher.can_wrap(model):
            covered.update(model.modules())
            patcher.wrap(model, between_graph_ends, outermost=True)
            _bucket_training(patcher, model)
        if isinstance(model, GenerationMixin):
            reason = unsupported_reason(model) or wrap_generate(patcher, model, generate)
            patcher.report("shapes", model, reason is None, reason or "on hpu, generates in bucketed, static shapes")


def _bucket_training(patcher: Patcher, base: Any) -> None:
    reason = model_reason(base) if family_of(base).token_wise else "it is not verified to work token by token"
    reason = None if is_recurrent_base(base) else reason
    reason = reason or (None if base.config.get_text_config() is base.config else "it takes more than text")
    heads = [it for it in patcher.ancestors(base) if isinstance(it, PreTrainedModel) and it.base_model is base]
    for model in filter(patcher.can_wrap, () if reason else (base, *heads[:1])):
        patcher.wrap(model, in_buckets, outermost=True)
    patcher.report("buckets", base, not reason, reason or "on hpu, pads its batches to a few lengths")
