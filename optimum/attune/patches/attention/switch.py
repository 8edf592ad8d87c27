"""Switches one model's attention implementation, on private copies of its configs: models may share theirs."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..report import Entry
from .inspection import usage_of
from .setting import NAME, SETTING, Origin, Setting

_REPLACEABLE = (None, "eager", "sdpa", "flex_attention", NAME)
_NO_INTERFACE = "does not use transformers' attention interface"

Modules = dict[str, nn.Module]


def switch_attention(model: nn.Module, backend: str | None, rollback: ExitStack) -> list[Entry]:
    """Give the registry every layer that it can serve. `backend=None` keeps an earlier choice."""
    modules = dict(model.named_modules())
    layers = {path: module for path, module in modules.items() if usage_of(cast(Any, type(module)))}
    origins = _origins(modules)
    stock = _stock_names(modules, origins)
    objections = _objections(layers, stock)
    served = [path for path in layers if path not in objections]

    # The modules around a layer build its mask, so their configs switch with its own.
    refused = {id(config) for path in objections for config in _configs(layers[path]).values()}
    wanted = {id(config): config for path in _with_ancestors(served) for config in _configs(modules[path]).values()}
    names = {
        key: NAME
        for key, config in wanted.items()
        if key not in refused and stock[key] in _REPLACEABLE and not _returns_weights(config)
    }
    renamer = _Renamer(names, keep=origins)
    for module in modules.values():
        before = _configs(module)
        after = {attribute: renamer(config) for attribute, config in before.items()}
        earlier = vars(module).get(SETTING)
        if earlier is None and all(after[attribute] is config for attribute, config in before.items()):
            continue
        own_origins = tuple(
            Origin(after[attribute], origins[id(old)].original if id(old) in origins else old, stock[id(old)])
            for attribute, old in before.items()
        )
        chosen = earlier.backend if backend is None and earlier is not None else backend
        setting = Setting(chosen, stock.get(id(before.get("config"))) or "eager", own_origins)
        _assign(module, {**after, SETTING: setting}, rollback)
    return _entries(modules, layers, objections)


def restore_attention(model: nn.Module) -> None:
    """Give back the original config objects; one that has been edited since stays as a copy, with its edits."""
    modules = dict(model.named_modules())
    origins = _origins(modules)
    stock = _stock_names(modules, origins)
    ours = [c for module in modules.values() for c in _configs(module).values() if c._attn_implementation == NAME]
    renamer = _Renamer({id(config): stock[id(config)] for config in ours}, prefer=origins)
    for module in modules.values():
        vars(module).update({attribute: renamer(config) for attribute, config in _configs(module).items()})
        vars(module).pop(SETTING, None)


class _Renamer:
    """Maps a config to one with new implementation names, in it and its sub-configs. It never edits a config."""

    def __init__(
        self, names: dict[int, Any], keep: dict[int, Origin] | None = None, prefer: dict[int, Origin] | None = None
    ) -> None:
        self.names = names
        self.keep = keep or {}  # private already
        self.prefer = prefer or {}  # whose original is to be used if it is still the same
        self.done: dict[int, tuple[PreTrainedConfig, PreTrainedConfig]] = {}

    def __call__(self, config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in self.done:
            self.done[id(config)] = (config, config)  # Holding the config keeps its id taken.
            self.done[id(config)] = (config, self._renamed(config))
        return self.done[id(config)][1]

    def _renamed(self, config: PreTrainedConfig) -> PreTrainedConfig:
        key = id(config)
        changes: dict[str, Any] = {
            attribute: self(part) for attribute, part in _configs(config).items() if self(part) is not part
        }
        if key in self.names and not (key in self.keep and config._attn_implementation == self.names[key]):
            changes["_attn_implementation_internal"] = self.names[key]
        renamed = copy.copy(config) if changes else config
        vars(renamed).update(changes)
        if key in self.prefer and _same_fields(renamed, self.prefer[key].original):
            return self.prefer[key].original
        return renamed


def _same_fields(first: object, second: object) -> bool:
    ours, theirs = vars(first), vars(second)
    return ours.keys() == theirs.keys() and all(
        value is theirs[name] or (isinstance(value, (str, int, float)) and value == theirs[name])
        for name, value in ours.items()
    )


def _configs(holder: object) -> dict[str, PreTrainedConfig]:
    return {attribute: value for attribute, value in vars(holder).items() if isinstance(value, PreTrainedConfig)}


def _origins(modules: Modules) -> dict[int, Origin]:
    settings = (vars(module).get(SETTING) for module in modules.values())
    return {id(origin.private): origin for setting in settings if setting for origin in setting.origins}


def _stock_names(modules: Modules, origins: dict[int, Origin]) -> dict[int, str | None]:
    """Each config's implementation without this package. For a model loaded by our name, that is its default."""
    names: dict[int, str | None] = {}
    defaults = {"": "eager"}
    for path, module in modules.items():
        default = defaults[path.rpartition(".")[0]]
        if isinstance(module, PreTrainedModel):
            default = "sdpa" if module._supports_sdpa else "eager"
        defaults[path] = default
        for config in _configs(module).values():
            name = config._attn_implementation
            if name == NAME:
                name = origins[id(config)].stock if id(config) in origins else default
            if names.setdefault(id(config), name) == "eager" and isinstance(module, PreTrainedModel):
                names[id(config)] = name  # A wrapper may hold the config too, and comes first.
    return names


def _returns_weights(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "output_attentions", False))


def _objections(layers: Modules, stock: dict[int, str | None]) -> dict[str, str]:
    """Why each layer that must stay on stock attention does. It keeps those that share its config there too."""
    by_config: dict[int, str] = {}
    for layer in layers.values():
        config = vars(layer).get("config")
        if reason := _objection(layer, config, stock.get(id(config))):
            by_config.setdefault(id(config), reason)
    keys = {path: id(vars(layer).get("config")) for path, layer in layers.items()}
    return {path: by_config[key] for path, key in keys.items() if key in by_config}


def _objection(layer: nn.Module, config: object, stock: str | None) -> str | None:
    usage = usage_of(cast(Any, type(layer)))
    if usage is None or not isinstance(config, PreTrainedConfig):
        return "has no transformers config that names its attention implementation"
    if stock not in _REPLACEABLE:
        return f"was loaded with attn_implementation={stock!r}, which is kept"
    if _returns_weights(config):
        return "its config asks for attention weights on every call"
    if usage.selects_blocks:
        return "block-sparse attention builds its mask only for eager and sdpa"
    if stock == "eager" and config.model_type.startswith("blt"):
        return "it pools padded positions with real ones, and eager attention gives them other values"
    if usage.extras and stock in (None, "eager"):
        return f"its attention function is not plain softmax attention: it uses {', '.join(usage.extras)}"
    return None


def _with_ancestors(paths: list[str]) -> set[str]:
    return {".".join(parts[:end]) for parts in (path.split(".") for path in paths) for end in range(len(parts) + 1)}


def _assign(module: nn.Module, attributes: dict[str, Any], rollback: ExitStack) -> None:
    fields = vars(module)
    for name in attributes:
        if name in fields:
            rollback.callback(fields.__setitem__, name, fields[name])
        else:
            rollback.callback(fields.pop, name, None)
    fields.update(attributes)


def _entries(modules: Modules, layers: Modules, objections: dict[str, str]) -> list[Entry]:
    others = set(_other_attention(modules, _with_ancestors(list(layers)), layers))
    entries = []
    for path, module in modules.items():
        name = type(module).__name__
        if path in objections or path in others:
            entries.append(Entry("attention", path, False, f"{name}: {objections.get(path, _NO_INTERFACE)}"))
        elif path in layers:
            backend = vars(module)[SETTING].backend
            how = "the fastest backend for each call" if backend is None else f"backend {backend!r}"
            entries.append(Entry("attention", path, True, f"{name}: runs on {how}"))
    return entries or [Entry("attention", "", False, f"{type(modules['']).__name__}: {_NO_INTERFACE}")]


def _other_attention(modules: Modules, around_layers: set[str], layers: Modules) -> Iterator[str]:
    """The outermost modules that are attention by their name, but have no part in the interface."""
    covered = set(layers)
    for path, module in modules.items():
        if path and path.rpartition(".")[0] in covered:
            covered.add(path)
        elif "Attention" in type(module).__name__ and path not in around_layers:
            covered.add(path)
            yield path
