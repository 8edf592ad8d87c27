"""Applies patches to one model, all or none, and takes them off again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from ..runtime.stats import SWITCHES, Counters, warn_of_no_effect
from . import methods
from .report import Entry, Report
from .state import STATE, Options, State, Wrapper, state_of

_Module = TypeVar("_Module")
REPLACED = "its forward is already replaced or wrapped"


class Patcher:
    """What a patch is given. Each call of `patch` decides everything anew, and keeps the earlier options and counts."""

    def __init__(self, root: nn.Module, options: Options) -> None:
        self.root = root
        self.modules = dict(root.named_modules())
        self.undo = ExitStack()  # for edits that are not to a module's own attributes
        self.asked = options
        self._paths = {module: path for path, module in self.modules.items()}
        self.earlier_states = {module: state for module in self._paths if (state := state_of(module)) is not None}
        self._states: dict[nn.Module, State] = {}
        self._counters: dict[nn.Module, Counters] = {}
        self._entries: list[Entry] = []

    def apply(self, patches: Iterable[Callable[["Patcher"], None]]) -> Report:
        """If a patch fails, the model is as it was."""
        with self.undo:
            for module in self._paths:
                self.undo.callback(_reset, module, dict(vars(module)))
            for module in self.earlier_states:
                self.state(module)
            for patch in patches:
                patch(self)
            for module, state in self._states.items():
                _install(module, state, self.earlier_states.get(module))
            self._await_switches()
            self.undo.pop_all()
        return Report.of(type(self.root).__name__, self._entries)

    def each(self, kind: type[_Module]) -> Iterator[_Module]:
        return (module for module in self._paths if isinstance(module, kind))

    def ancestors(self, module: nn.Module) -> Iterator[nn.Module]:
        """The nearest first."""
        path = self._paths[module]
        while path:
            path = path.rpartition(".")[0]
            yield self.modules[path]

    def options(self, module: nn.Module) -> Options:
        """Those of this call, over the earlier ones of the module, or of the nearest patched module around it."""
        earlier = (
            self.earlier_states[it].options for it in (module, *self.ancestors(module)) if it in self.earlier_states
        )
        return self.asked.over(next(earlier, Options()))

    def earlier(self, module: nn.Module, name: str) -> Any:
        """The setting that an earlier call left."""
        return self.earlier_states[module].settings.get(name) if module in self.earlier_states else None

    def settings(self, module: nn.Module) -> dict[str, Any]:
        """What this call has decided about the module so far."""
        return self._states[module].settings if module in self._states else {}

    def state(self, module: nn.Module) -> State:
        if module not in self._states:
            state = self._states[module] = vars(module)[STATE] = State(self.options(module), self._counters_for(module))
            if module in self.earlier_states:
                state.caches = dict(self.earlier_states[module].caches)
        return self._states[module]

    def can_wrap(self, module: nn.Module, name: str = "forward") -> bool:
        """Code that took the method's place after an earlier patch is taken to call ours."""
        was_wrapped = module in self.earlier_states and name in self.earlier_states[module].wrappers
        return was_wrapped or not methods.is_replaced(module, name)

    def wrap(self, module: nn.Module, wrapper: Wrapper, name: str = "forward", outermost: bool = False) -> None:
        """Put a `stored_as` function around the method, by default inside the wrappers that are there."""
        wrappers = self.state(module).wrappers
        others = wrappers.get(name, ())
        if wrapper not in others:
            wrappers[name] = (*others, wrapper) if outermost else (wrapper, *others)

    def prepare(self, module: nn.Module, preparation: Callable[[Any], None]) -> None:
        """Call such a function with the module before each `forward`."""
        state = self.state(module)
        state.wrappers.setdefault("forward", ())
        state.preparations += (preparation,)

    def runs_on(self, module: nn.Module) -> str:
        backend = self.options(module).backend
        return "runs on " + ("the fastest backend for each call" if backend is None else f"backend {backend!r}")

    def report(self, patch: str, module: nn.Module, applied: bool, detail: str, part: str = "") -> None:
        path = f"{self._paths[module]}.{part}".strip(".")
        self._entries.append(Entry(patch, path, applied, f"{type(module).__name__}: {detail}"))

    def report_absence(self, patch: str, reason: str) -> None:
        """Every fast path has a line on every model."""
        if not self.has_reported(patch):
            self.report(patch, self.root, False, reason)

    def has_reported(self, patch: str) -> bool:
        return any(entry.patch == patch for entry in self._entries)

    def _counters_for(self, module: nn.Module) -> Counters:
        models = [it for it in (module, *self.ancestors(module)) if isinstance(it, PreTrainedModel)]
        owner = models[-1] if models else self.root
        if owner not in self._counters:
            inside = owner.modules() if models else (owner,)
            self._counters[owner] = next(
                (self.earlier_states[it].counters for it in inside if it in self.earlier_states), Counters()
            )
        return self._counters[owner]

    def _await_switches(self) -> None:
        """A switch that cannot work is warned of now, and any other if the model's calls keep passing it by."""
        for path, switch in SWITCHES.items():
            if (wanted := getattr(self.asked, switch)) is None:
                continue
            entries = [entry for entry in self._entries if entry.patch == path]
            for counters in self._counters.values():
                counters.awaited.pop(path, None)
            if wanted and not any(entry.applied for entry in entries):
                warn_of_no_effect(path, entries[0].detail)
            for entry in entries if wanted else ():
                counters = self._counters_for(self.modules[entry.path])
                if entry.applied and not counters.counts[path, None]:
                    counters.awaited[path] = 0


def _install(module: nn.Module, state: State, earlier: State | None) -> None:
    if state.wrappers:
        state.wrappers.update({name: (wrapper,) for name, wrapper in methods.COPYING.items()})
    for name in earlier.wrappers.keys() - state.wrappers.keys() if earlier else ():
        methods.uninstall(module, name)
    for name in state.wrappers:
        methods.install(module, name)


def _reset(module: nn.Module, fields: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(fields)
