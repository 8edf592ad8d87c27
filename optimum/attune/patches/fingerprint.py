"""All that a recorded graph freezes about a model: its code, its Python values and where its tensors lie.

Tensors' contents are left out, since a replay reads them anew.
"""

import operator
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _compat
from ..backends import devices
from ..backends.registry import all_backends, requested_name
from ..runtime import graphs
from .foreign import COLLECTING, defining_class, foreign_function, has_hooks, is_stock_class, operations_are_watched
from .layers.projection import dequantiser
from .snapshot import remembered

# Code that does the same in every call. Any other may count, log or branch, so it has to run each time.
_REPLAYABLE_HOOKS = (
    *("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils"),
    *("bitsandbytes.nn.", "optimum.attune.", *COLLECTING),
    "transformers.modeling_utils",  # the hook that gradient checkpointing puts on the embeddings
)
# PEFT's hooks are not among them: they hand each row an adapter or an offset of its own.
_REPLAYABLE = (*_REPLAYABLE_HOOKS, "peft.tuners.lora.", "peft.utils.other")
_layout = operator.attrgetter("device", "dtype", "shape")


class Places(NamedTuple):
    """Where a model keeps its tensors. It is the same object for as long as the model's code and attributes are."""

    token: object
    tables: list[nn.Module]
    own: list[tuple[str, str]]  # The root's are named, since it must not be kept alive.
    held: list[tuple[dict[str, Any], str]]
    quantised: list[tuple[dict[str, Any], str]]


def fingerprint(model: nn.Module, device: torch.device, places: Places | str | None = None) -> list[object] | str:
    """A text says what a replay would skip that has to happen in every call, such as a hook.

    A caller that notices edits of the model itself brings its `places`.
    """
    if operations_are_watched():
        return "a mode intercepts torch's operations"
    if isinstance(places := places or known_places(model), str):
        return places
    found: list[object] = [places.token, device, graphs.settings(device), requested_name(), *all_backends().values()]
    for table in places.tables:
        if has_hooks(table, _REPLAYABLE_HOOKS):
            return f"{type(table).__name__} has a hook or a replaced forward"
        found += (type(table), *(it for it in vars(table).values() if isinstance(it, (int, float))))
    tensors: list[Any] = [(vars(model)[kind] if kind else vars(model)).get(name) for kind, name in places.own]
    tensors = [it for it in (*tensors, *[held.get(name) for held, name in places.held]) if it is not None]
    scalars, layouts = [it for it in tensors if not it.ndim and type(it) is Tensor], list(map(_layout, tensors))
    is_plain = all(map(devices.is_plain, dict(zip(map(type, tensors), tensors, strict=True)).values()))
    if not is_plain or {place for place, _, shape in layouts if shape} - {device}:
        return "its weights are quantised, sharded or on several devices"
    # A scalar buffer becomes a Python float, and kernels are handed the value of one on another device.
    found += (it.is_inference() or _compat.version_of(it) if it.device == device else it.item() for it in scalars)
    found += (held[name].data_ptr() for held, name in places.quantised)
    return [*found, layouts, list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))]


def known_places(model: nn.Module) -> Places | str:
    return remembered(model, places_of, _watched)


def _tables(model: nn.Module) -> list[nn.Module]:
    """Trainers put a new hook on the token embedding around each rollout, which must not count as an edit."""
    return [it for it in model.children() if isinstance(it, nn.Embedding)]


def _watched(model: nn.Module) -> list[nn.Module]:
    tables = _tables(model)
    return [it for it in model.modules() if it not in tables]


def places_of(model: Any, outside: Container[nn.Module] = ()) -> Places | str:
    """The root's own hooks and wrappers run around the graph, as do the modules `outside`."""
    modules = [it for it in model.modules() if it not in outside]
    places = Places(object(), [it for it in _tables(model) if it not in outside], [], [], [])
    for module in modules:
        if module is not model and module not in places.tables and has_hooks(module, _REPLAYABLE_HOOKS):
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
    for it in {type(module) for module in modules}:
        if not defining_class(it).__module__.startswith(_REPLAYABLE) or not is_stock_class(it):
            return f"{it.__name__} has code that must run in every call"
    return places
