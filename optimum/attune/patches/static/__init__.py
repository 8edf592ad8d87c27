"""For devices that compile every shape, as Gaudi does: generation in few shapes, and graph ends for lazy mode.

It is applied only on a machine that may have such a device, and acts only while the model is on one.
"""

import functools
from contextlib import ExitStack

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ...backends import devices
from ..report import Entry
from . import graph_ends
from .generation import generate
from .steps import objection


def keep_shapes_static(model: nn.Module, rollback: ExitStack) -> list[Entry]:
    if not devices.some_device_may_compile_each_shape():
        return []
    entries = []
    covered: set[nn.Module] = set()
    for path, module in model.named_modules():
        if not isinstance(module, PreTrainedModel):
            continue
        # Wrappers and heads call `forward` in their own ways, but all of them call the base model.
        if module.base_model is module and module not in covered:
            covered.update(module.modules())
            if graph_ends.install(module):
                rollback.callback(graph_ends.uninstall, module)
        if not isinstance(module, GenerationMixin):
            continue
        is_ours = _is_ours(module)
        reason = "its generate is already replaced" if "generate" in vars(module) and not is_ours else objection(module)
        if reason is None and not is_ours:
            vars(module)["generate"] = functools.partial(generate, module)  # Unlike a bound method, it pickles.
            rollback.callback(vars(module).pop, "generate")
        detail = reason or "on hpu, generates in bucketed, static shapes"
        entries.append(Entry("shapes", path, reason is None, f"{type(module).__name__}: {detail}"))
    return entries


def restore_shapes(model: nn.Module) -> None:
    for module in model.modules():
        graph_ends.uninstall(module)
        if _is_ours(module):
            del vars(module)["generate"]


def _is_ours(module: nn.Module) -> bool:
    return getattr(vars(module).get("generate"), "func", None) is generate
