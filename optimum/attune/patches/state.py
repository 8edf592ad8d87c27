"""All that the patches keep on a module, under one attribute."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._pickles import name_of, named, reduced, stored_as
from ..runtime.stats import Counters

STATE = "_attune"

# Called as wrapper(inner, module, *args, **kwargs), and may go on with inner(module, *args, **kwargs).
Wrapper = Callable[..., Any]


class Options(NamedTuple):
    """The keywords of `patch`. None is the default."""

    backend: str | None = None
    skip_padding: bool | None = None
    fuse_layers: bool | None = None
    fuse_loss: bool | None = None
    graph_decoding: bool | None = None
    split_documents: bool | None = None
    fast_sampling: bool | None = None
    graph_layers: bool | None = None

    def over(self, earlier: "Options") -> "Options":
        return earlier._replace(**{name: it for name, it in self._asdict().items() if it is not None})


class State:
    """`patch` replaces a module's state and never edits it, so a patch that fails has only to put the old one back."""

    def __init__(self, options: Options, counters: Counters) -> None:
        self.options = options
        self.counters = counters
        self.wrappers: dict[str, tuple[Wrapper, ...]] = {}  # by method; the last is the outermost
        self.preparations: tuple[Callable[[Any], None], ...] = ()  # called with the module before its `forward`
        self.settings: dict[str, Any] = {}  # what each patch decided, by its name; it goes into pickles
        self.caches: dict[str, Any] = {}  # what each patch has learnt from calls; a copy starts without

    def __reduce__(self) -> tuple[Any, ...]:
        wrappers = {method: tuple(map(name_of, chain)) for method, chain in self.wrappers.items()}
        preparations = tuple(map(name_of, self.preparations))
        return reduced(_state, self.options._asdict(), self.counters, wrappers, preparations, self.settings)


@stored_as("state")
def _state(
    options: dict[str, Any],
    counters: Counters,
    wrappers: dict[str, tuple[str, ...]],
    preparations: tuple[str, ...],
    settings: dict[str, Any],
) -> State:
    state = State(Options(**options), counters)
    state.wrappers = {method: tuple(map(named, chain)) for method, chain in wrappers.items()}
    state.preparations = tuple(map(named, preparations))
    state.settings = dict(settings)
    return state


def state_of(module: object) -> Any:
    """The module's `State`, or None."""
    return vars(module).get(STATE)
