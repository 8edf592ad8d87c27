"""transformers picks its Hub kernels anew whenever a model changes mode, which clears each layer's own `forward`."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._pickles import stored_as
from .methods import install
from .patcher import Patcher
from .state import Wrapper, state_of

_METHODS = ("set_use_kernels", "reset_kernels")


def outlast_hub_kernels(patcher: Patcher) -> None:
    for model in patcher.each(PreTrainedModel):
        for name in _METHODS if any(map(_has_patched_forward, model.modules())) else ():
            if hasattr(model, name) and patcher.can_wrap(model, name):
                patcher.wrap(model, _picking_kernels, name)


@stored_as("hub kernels")
def _picking_kernels(pick: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A layer that got a kernel keeps it. Any other gets its patches back."""
    try:
        return pick(model, *args, **kwargs)
    except ValueError as error:
        if not str(error).startswith("Unsupported device type"):
            raise
        return None  # `kernels` refuses a Gaudi's name. It has none for that device, so there was nothing to pick.
    finally:
        for module in filter(_has_patched_forward, model.modules()):
            install(module, "forward")


def _has_patched_forward(module: nn.Module) -> bool:
    return (state := state_of(module)) is not None and "forward" in state.wrappers
