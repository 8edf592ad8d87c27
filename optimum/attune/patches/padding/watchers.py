"""Finds code inside a model that might expect `[B, T]`: hooks, compiled parts and layers that are not known."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import _has_any_global_hook

from ..binding import Bound
from ..layers.known import homes
from ..wrapping import forward_in_place

# Sharding and checkpointing pass activations along unread, and what transformers collects is unpacked afterwards.
_BYSTANDERS = (
    "transformers.utils.output_capturing",
    "torch.distributed.fsdp.",
    "torch.distributed.algorithms._checkpoint.",
    "optimum.attune.",
)
_PER_TOKEN = (
    *_BYSTANDERS,
    "transformers.activations",
    "transformers.pytorch_utils",
    "torch.nn.modules.container",
    "peft.tuners.lora.",
)
_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.", "bitsandbytes.", "optimum.attune.")
_PER_TOKEN_CLASSES = (
    nn.Linear,
    nn.Embedding,
    nn.LayerNorm,
    nn.Dropout,
    nn.Identity,
    nn.GELU,
    nn.ReLU,
    nn.SiLU,
    nn.Tanh,
)


def is_watched(base: Any) -> bool:
    """Asked on every padded call, as hooks come and go. The token embedding is exempt: it runs before packing."""
    if _has_any_global_hook():
        return True
    embedding = base.get_input_embeddings()
    family = next(owner.__module__ for owner in type(base).__mro__ if owner.__module__.startswith("transformers."))
    queue, kinds = list(base._modules.values()), set()
    for module in queue:
        if module is None or module is embedding:
            continue
        fields = module.__dict__
        kinds.add(module.__class__)
        if fields.get("_compiled_call_impl") is not None:
            return True
        if fields["_backward_hooks"] or fields["_backward_pre_hooks"]:
            return True
        if fields["_forward_hooks"] or fields["_forward_pre_hooks"]:
            hooks = (*fields["_forward_hooks"].values(), *fields["_forward_pre_hooks"].values())
            if not all(map(_is_bystander, hooks)):
                return True
        is_replaced = "forward" in fields and type(fields["forward"]) is not Bound
        if is_replaced and (held := forward_in_place(module)) is not None and not _is_bystander(held):
            return True
        queue += fields["_modules"].values()
    return not all(_is_per_token(kind, family) and is_untouched(kind.forward) for kind in kinds)


@functools.lru_cache(maxsize=256)
def is_untouched(forward: object) -> bool:
    """Whether no other code has replaced or wrapped this `forward` on its class."""
    return all(home.startswith(_LIBRARIES) for home in homes(forward))


@functools.cache
def _is_per_token(module_class: type, family: str) -> bool:
    source = next(owner for owner in module_class.__mro__ if "forward" in vars(owner))
    if source is nn.Module or source.__module__ == family or source.__module__.startswith(_PER_TOKEN):
        return True
    return source in _PER_TOKEN_CLASSES or source.__module__.startswith("bitsandbytes.")


def _is_bystander(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(_BYSTANDERS)
