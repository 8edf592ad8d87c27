"""A patched model names its attention on private copies of its configs, since other models may share the originals."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .. import _compat
from .._pickles import reduced, stored_as
from .patcher import Patcher
from .state import STATE, State, Wrapper

NAME = "attune"
_LINKS, _LENT = "configs", "lent configs"
_lending = threading.Lock()


@stored_as("config link")
class Link:
    """A config and its private copy. An edit of either reaches the other by the model's next call."""

    def __init__(self, original: PreTrainedConfig, private: PreTrainedConfig) -> None:
        self.original, self.private = original, private
        self.accept()

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(Link, self.original, self.private)

    def accept(self) -> None:
        self.seen = [dict(vars(self.original)), dict(vars(self.private))]

    def carry_edits(self) -> None:
        now = [vars(self.original), vars(self.private)]
        with contextlib.suppress(RuntimeError, ValueError):  # An array has taken another value's place.
            if self.seen == now:
                return
        edits = [
            ({name: it for name, it in fields.items() if seen.get(name, seen) is not it}, seen.keys() - fields.keys())
            for seen, fields in zip(self.seen, now, strict=True)
        ]
        for changed, removed in edits:
            for fields in now:
                fields.update(changed)
                for name in removed:
                    fields.pop(name, None)
        self.accept()


def configs_in(holder: object) -> dict[str, Any]:
    return {attribute: value for attribute, value in vars(holder).items() if isinstance(value, PreTrainedConfig)}


def implementation(model: nn.Module) -> str | None:
    """The attention that a model's calls use."""
    state = getattr(model, STATE, None)
    lent = None if state is None else state.settings.get(_LENT)
    return _compat.implementation_of(lent["config"][1] if lent and "config" in lent else model.config)


def restore_configs(root: nn.Module, states: Iterable[State]) -> list[Link]:
    """Put the originals back, with every edit. A model that was loaded by our name gets its default implementation."""
    links = list({id(link): link for state in states for link in state.settings.get(_LINKS, ())}.values())
    for link in links:
        link.carry_edits()
    originals = {id(link.private): link.original for link in links}
    names, defaults = {}, {"": "eager"}
    for path, module in root.named_modules():
        vars(module).update({name: originals.get(id(it), it) for name, it in configs_in(module).items()})
        is_model = isinstance(module, PreTrainedModel)
        default = _compat.default_implementation(module) if is_model else defaults[path.rpartition(".")[0]]
        defaults[path] = default
        for config in configs_in(module).values():
            # A wrapper may hold the config too, and comes first.
            if _compat.implementation_of(config) == NAME and (
                id(config) not in names or (is_model and default == "sdpa")
            ):
                names[id(config)] = default
    renamed: dict[int, Link] = {}
    for module in root.modules() if names else ():
        vars(module).update({name: _renamed(it, names, renamed, {}) for name, it in configs_in(module).items()})
    return links


def switch_configs(patcher: Patcher, wanted: Iterable[PreTrainedConfig], earlier: list[Link]) -> None:
    """Give the modules that hold the `wanted` configs, which are originals, copies that name our attention."""
    names = {id(config): NAME for config in wanted}
    reused = {id(link.original): link for link in earlier}
    for link in earlier:
        patcher.undo.callback(vars(link.private).update, dict(vars(link.private)))
        patcher.undo.callback(setattr, link, "seen", link.seen)
    made: dict[int, Link] = {}
    for module in patcher.modules.values():
        pairs = {name: (it, _renamed(it, names, made, reused)) for name, it in configs_in(module).items()}
        if pairs := {name: pair for name, pair in pairs.items() if pair[0] is not pair[1]}:
            _hand_over(patcher, module, pairs)
    links = tuple(link for link in made.values() if link.private is not link.original)
    for module in patcher.modules.values():
        if _LINKS in patcher.settings(module):
            patcher.state(module).settings[_LINKS] = links


def _hand_over(patcher: Patcher, module: nn.Module, pairs: dict[str, tuple[Any, Any]]) -> None:
    settings = patcher.state(module).settings
    settings[_LINKS] = ()
    is_entrance = (isinstance(module, PreTrainedModel) or module is patcher.root) and patcher.can_wrap(module)
    if is_entrance:
        patcher.prepare(module, _carry_edits)
    # A config accepts `output_attentions = True` only while it names eager attention.
    if is_entrance and all(_compat.implementation_of(original) == "eager" for original, _ in pairs.values()):
        settings[_LENT] = pairs
        patcher.wrap(module, _with_private_configs)
        if hasattr(type(module), "generate") and patcher.can_wrap(module, "generate"):  # It may build masks itself.
            patcher.wrap(module, _with_private_configs, "generate")
    else:
        vars(module).update({name: private for name, (_, private) in pairs.items()})


def _renamed(config: Any, names: dict[int, str], made: dict[int, Link], reused: dict[int, Link]) -> Any:
    """The config, or a copy in which it and its sub-configs have their new `names`."""
    if id(config) not in made:
        made[id(config)] = Link(config, config)
        parts = {attribute: _renamed(part, names, made, reused) for attribute, part in configs_in(config).items()}
        if id(config) in names or any(part is not vars(config)[attribute] for attribute, part in parts.items()):
            link = made[id(config)] = reused.get(id(config)) or Link(config, copy.copy(config))
            name = names.get(id(config), _compat.implementation_of(config))
            vars(link.private).update({**parts, _compat.IMPLEMENTATION: name})
            link.accept()
    return made[id(config)].private


@stored_as("carry config edits")
def _carry_edits(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        for link in vars(module)[STATE].settings[_LINKS]:
            link.carry_edits()


@stored_as("lend configs")
def _with_private_configs(forward: Wrapper, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = getattr(module, STATE)
    _exchange(module, state, +1)
    try:
        return forward(module, *args, **kwargs)
    finally:
        _exchange(module, state, -1)


def as_in_a_call(module: Any, function: Callable[[], Any]) -> Any:
    """For what runs the inside of the module's `forward` again, after the call has ended."""
    is_lent = _LENT in getattr(module, STATE).settings
    return _with_private_configs(lambda module: function(), module) if is_lent else function()


def _exchange(module: Any, state: Any, step: int) -> None:
    """The originals come back when the last of several threads' calls ends."""
    is_compiling = torch.compiler.is_compiling()
    with contextlib.nullcontext() if is_compiling else _lending:
        calls = step if is_compiling else state.caches.get(_LENT, 0) + step
        if not is_compiling:
            state.caches[_LENT] = calls
        for name, (original, private) in state.settings[_LENT].items():
            held = getattr(module, name, None)
            if held is original or held is private:
                object.__setattr__(module, name, private if calls > 0 else original)
