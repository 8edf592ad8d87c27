"""For devices that compile every shape, as Gaudi does: generation in few shapes, and graph ends for lazy mode.

It is applied only on a machine that may have such a device, and acts only while the model is on one.
"""

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...backends import devices
from ..generation import wrap_generate
from ..patcher import Patcher
from .generation import generate
from .graph_ends import between_graph_ends
from .steps import unsupported_reason


def keep_shapes_static(patcher: Patcher) -> None:
    covered: set[nn.Module] = set()
    for model in patcher.each(PreTrainedModel) if devices.some_device_may_compile_each_shape() else ():
        # Wrappers and heads call `forward` in their own ways, but all of them call the base model.
        if model.base_model is model and model not in covered and patcher.can_wrap(model):
            covered.update(model.modules())
            patcher.wrap(model, between_graph_ends, outermost=True)
        if isinstance(model, GenerationMixin):
            reason = unsupported_reason(model) or wrap_generate(patcher, model, generate)
            patcher.report("shapes", model, reason is None, reason or "on hpu, generates in bucketed, static shapes")
