"""All that a recorded graph freezes about a model: its code, its Python values and where its tensors lie.

Tensors' contents are left out, since a replay reads them anew.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from ..backends import devices
from ..backends.registry import all_backends, requested_name
from ..runtime import graphs
from .foreign import COLLECTING, calls_are_intercepted, defining_class, foreign_function, has_hooks, is_stock_class
from .layers.projection import dequantiser
from .snapshot import remembered
from .state import STATE

# Code that does the same in every call. Any other may count, log or branch, so it has to run each time.
_REPLAYABLE = (
    *("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils"),
    *("peft.tuners.lora.", "peft.utils.other", "bitsandbytes.nn.", "optimum.attune.", *COLLECTING),
    "transformers.modeling_utils",  # the hook that gradient checkpointing puts on the embeddings
)


class Places(NamedTuple):
    """Where a model keeps its tensors. It is the same object for as long as the model's code and attributes are."""

    token: object
    tables: list[nn.Module]
    own: list[tuple[str, str]]  # The root's are named, since it must not be kept alive.
    held: list[tuple[dict[str, Any], str]]
    quantised: list[tuple[dict[str, Any], str]]


def fingerprint(model: nn.Module, device: torch.device) -> list[object] | str:
    """A text says what a replay would skip that has to happen in every call, such as a hook."""
    if _compat.len_torch_dispatch_stack() or calls_are_intercepted():
        return "a mode intercepts torch's operations"
    if isinstance(places := remembered(model, _examine, _watched), str):
        return places
    found: list[object] = [places.token, device, graphs.settings(device), requested_name(), *all_backends().values()]
    for table in places.tables:
        if has_hooks(table, _REPLAYABLE):
            return f"{type(table).__name__} has a hook or a replaced forward"
        found += (type(table), *(it for it in vars(table).values() if isinstance(it, (int, float))))
    tensors = [vars(model)[kind].get(name) if kind else vars(model)[name] for kind, name in places.own]
    for tensor in (*tensors, *[held.get(name) for held, name in places.held]):
        if tensor is None:
            found.append(None)
        elif not devices.is_plain(tensor) or (tensor.ndim and tensor.device != device):
            return "its weights are quantised, sharded or on several devices"
        else:
            found.append((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
            if not tensor.ndim and type(tensor) is Tensor:
                # A scalar buffer becomes a Python float, and kernels are handed the value of one on another device.
                is_here = tensor.device == device
                found.append(tensor.is_inference() or _compat.version_of(tensor) if is_here else tensor.item())
    return found + [held[name].data_ptr() for held, name in places.quantised]


def places_of(model: nn.Module) -> Places:
    """Right after `fingerprint` has found no fault."""
    return vars(model)[STATE].caches[_examine][0][1]


def _tables(model: nn.Module) -> list[nn.Module]:
    """Trainers put a new hook on the token embedding around each rollout, which must not count as an edit."""
    return [it for it in model.children() if isinstance(it, nn.Embedding)]


def _watched(model: nn.Module) -> list[nn.Module]:
    tables = _tables(model)
    return [it for it in model.modules() if it not in tables]


def _examine(model: Any) -> Places | str:
    """The root's own hooks and wrappers run around the graph."""
    places = Places(object(), _tables(model), [], [], [])
    for module in model.modules():
        if module is not model and module not in places.tables and has_hooks(module, _REPLAYABLE):
            return f"{type(module).__name__} has a hook or a replaced forward"
        if name := foreign_function(module):
            return f"{type(module).__name__}.{name} must run in every call"
        fields, is_quantised = vars(module), dequantiser(module) is not None
        named = [(kind, name) for kind in ("_parameters", "_buffers") for name in fields[kind]]
        for kind, name in (*named, *(("", name) for name, it in fields.items() if isinstance(it, Tensor))):
            if module is model:
                places.own.append((kind, name))
            else:
                chosen = places.quantised if is_quantised and name == "weight" else places.held
                chosen.append((fields[kind] if kind else fields, name))
    for kind in {type(module) for module in model.modules()}:
        if not defining_class(kind).__module__.startswith(_REPLAYABLE) or not is_stock_class(kind):
            return f"{kind.__name__} has code that must run in every call"
    return places
