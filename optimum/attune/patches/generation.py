"""How a patch runs its own decoding loop inside transformers' `generate`, which still prepares everything."""

import copy
from collections.abc import Callable
from typing import Any

from transformers.generation import GenerationMode

from .. import _compat
from .._pickles import stored_as
from .patcher import Patcher
from .state import Wrapper

# Those that a loop of ours can take over.
MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)


class Loop:
    """Given to `generate` as `custom_generate`. It is called as transformers' own loops are."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


def wrap_generate(patcher: Patcher, model: Any, wrapper: Wrapper) -> str | None:
    """Returns why it cannot be wrapped, if so."""
    if not patcher.can_wrap(model, "generate"):
        return "its generate is already replaced"
    if _compat.GENERATION_MODE_ARGUMENTS not in patcher.state(model).wrappers:
        patcher.wrap(model, _as_for_stock_loops, _compat.GENERATION_MODE_ARGUMENTS)
    patcher.wrap(model, wrapper, "generate")
    return None


@stored_as("loop arguments")
def _as_for_stock_loops(extract: Wrapper, model: Any, custom_generate: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom loop would be given no streamer, and `generate` would lose its tokenizer."""
    return extract(model, None if isinstance(custom_generate, Loop) else custom_generate, *args, **kwargs)


def mode_of(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GenerationMode | None:
    """The kind of decoding that this call of `generate` asks for. None if it brings a loop or an assistant."""
    if len(args) > 2 or kwargs.get("custom_generate") is not None or kwargs.get("assistant_model") is not None:
        return None
    given = args[1] if len(args) > 1 else kwargs.get("generation_config")
    config = copy.copy(model.generation_config)
    vars(config).update({name: it for name, it in (vars(given) if given else {}).items() if it is not None})
    vars(config).update({name: it for name, it in kwargs.items() if name in vars(config)})
    return config.get_generation_mode()
