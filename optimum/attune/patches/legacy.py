"""Opens models that the first release pickled whole. Its names stand for inert objects, and `patch` runs anew."""

import functools
import sys
from collections.abc import Callable
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .. import _compat
from .state import Options

_ATTENTION = "_attune_attention"
_Repatch = Callable[[nn.Module], object]
_repatch: list[_Repatch] = []


class _Old:
    """Any function or object of which nothing is kept."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Fields:
    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Bound(_Old):
    def __setstate__(self, state: Any) -> None:
        _patch_once_loaded(state[1][0])


class _BufferTable(dict):
    def __init__(self, owner: nn.Module) -> None:
        _patch_once_loaded(owner)

    def __setstate__(self, state: Any) -> None:
        self.update(state[1])


class _Float(float):
    pass


_NAMES: dict[str, dict[str, Any]] = {
    "binding": {"Bound": _Bound},
    "wrapping": {"_BoundWrapped": _Bound},
    "attention.setting": {"Setting": _Fields, "Origin": _Fields},
    "padding.setting": {"Setting": _Fields},
    "padding.heads": {},
    "layers.forwards": {"Choice": SimpleNamespace},
    "decoding.recordings": {},
    "constants.table": {"BufferTable": _BufferTable},
    "constants.scalars": {"ScalarUse": _Fields, "Arithmetic": _Fields, "CastFloat": _Float},
}
# These files still exist.
_LATER_NAMES: dict[str, dict[str, Any]] = {
    "loss.forward": {"Setting": _Fields},
    "static.graph_ends": {"_before_forward": _Old, "_after_forward": _Old},
    "xlstm.forward": {},
}


def register_old_names(repatch: _Repatch) -> None:
    _repatch.append(repatch)
    for path, names in _NAMES.items():
        module = sys.modules[f"{__package__}.{path}"] = ModuleType(f"{__package__}.{path}")
        vars(module).update(names, __getattr__=_any_other_name)
    for path, names in _LATER_NAMES.items():
        if (existing := sys.modules.get(f"{__package__}.{path}")) is not None:
            vars(existing).update(names)


def _any_other_name(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Old


def _patch_once_loaded(module: nn.Module) -> None:
    """pickle asks the instance for `__setstate__`, when all that the module holds is loaded."""
    if not vars(module):
        vars(module)["__setstate__"] = functools.partial(_loaded, module)


def _loaded(module: nn.Module, fields: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(fields)
    is_part = any(name.startswith("_attune_") for name in fields) or isinstance(fields.get("forward"), _Bound)
    if isinstance(module, PreTrainedModel) or not is_part:
        _repatch[0](module)


def remove_old_patches(model: nn.Module) -> Options:
    """Returns the options that the first release was given."""
    options: dict[str, Any] = {}
    for module in model.modules():
        fields = vars(module)
        old = {name: fields.pop(name) for name in list(fields) if name.startswith("_attune_")}
        options |= {name: it for name, it in _options_in(old).items() if it is not None}
        for private, _, stock in old[_ATTENTION][2] if _ATTENTION in old else ():
            vars(private)[_compat.IMPLEMENTATION] = stock
        for name, value in list(fields.items()):
            if isinstance(value, (_Bound, _Float)) or (name in module._buffers and type(value) is float):
                del fields[name]
                if name == _compat.HOOKED_FORWARD:
                    fields[name] = MethodType(type(module).forward, module)
            elif (
                name == "generate"
                and type(value) is functools.partial
                and value.func.__module__.startswith(__package__)
            ):
                del fields[name]
            elif name.endswith("_hooks") and isinstance(value, dict):
                for key in [key for key, hook in value.items() if hook is _Old]:
                    del value[key]
        if isinstance(module._buffers, _BufferTable):
            fields["_buffers"] = dict(module._buffers)
    return Options(**options)


def _options_in(old: dict[str, Any]) -> dict[str, Any]:
    attention, padding, layers = (old.get(f"_attune_{name}") for name in ("attention", "padding", "layers"))
    return {
        "backend": attention[0] if attention else old.get("_attune_rwkv4_backend"),
        "skip_padding": padding and padding[1],
        "fuse_layers": False if layers and not layers.wanted else None,
        "fuse_loss": True if old.get("_attune_loss") else None,
        "graph_decoding": False if old.get("_attune_decoding", True) is None else None,
    }
