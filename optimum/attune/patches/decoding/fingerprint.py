"""All that a recorded step freezes about a model: its code, its Python values and where its tensors lie.

Tensors' contents are left out, since a replay reads them anew.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ... import _compat
from ...backends.registry import all_backends, requested_name
from ...runtime import graphs
from ..foreign import COLLECTING, calls_are_intercepted, defining_class, has_hooks, is_stock_class
from ..snapshot import remembered

# Code that does the same for every token. Any other may count, log or branch, so it has to run each time.
_REPLAYABLE = (
    *("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils"),
    *("peft.tuners.lora.layer", "peft.tuners.lora.dora", "peft.utils.other", "optimum.attune.", *COLLECTING),
    "transformers.modeling_utils",  # the hook that gradient checkpointing puts on the embeddings
)
_PLAIN = (nn.Parameter, Tensor)


def fingerprint(model: nn.Module, device: torch.device) -> list[object] | str:
    """A text says what a replay would skip that has to happen at every token, such as a hook."""
    if _compat.len_torch_dispatch_stack() or calls_are_intercepted():
        return "a mode intercepts torch's operations"
    if isinstance(code := remembered(model, _examine), str):
        return code
    found: list[object] = [code, device, graphs.settings(device), requested_name(), *all_backends().values()]
    for module in model.modules():
        fields = vars(module)
        for tensor in (*fields["_parameters"].values(), *fields["_buffers"].values()):
            if tensor is not None and (type(tensor) not in _PLAIN or tensor.device != device):
                return "its weights are quantised, sharded or on several devices"
            found.append(None if tensor is None else _place(tensor))
        # A scalar buffer becomes a Python float, and kernels are handed the value of a scalar on another device.
        found += (
            _compat.version_of(it)
            for it in fields["_buffers"].values()
            if it is not None and not it.ndim and not it.is_inference()
        )
        found += (
            it.item() if it.device != device and not it.ndim else _place(it)
            for it in fields.values()
            if isinstance(it, Tensor)
        )
    return found


def _examine(model: Any) -> object:
    """A reason, or else a token that stays the same for as long as the model's code and attributes do."""
    for module in model.modules():
        if has_hooks(module, _REPLAYABLE):
            return f"{type(module).__name__} has a hook or a replaced forward"
    for kind in {type(module) for module in model.modules()}:
        if not defining_class(kind).__module__.startswith(_REPLAYABLE) or not is_stock_class(kind):
            return f"{kind.__name__} has code that must run for every token"
    return object()


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
