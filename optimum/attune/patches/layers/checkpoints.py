"""Where a layer's program may take the place of the checkpoint around it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ... import _compat
from ..foreign import has_hooks, is_library_code
from ..methods import is_ours
from ..state import Wrapper, state_of

# From a layer and its arguments to its result, or None.
Attempt = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]


def is_default(checkpoint: Any) -> bool:
    """Whether it is torch's, as transformers sets it up. Any other option or function asks for more than a rerun."""
    return (
        type(checkpoint) is functools.partial
        and checkpoint.func is torch.utils.checkpoint.checkpoint
        and checkpoint.keywords.get("use_reentrant") is False
        and checkpoint.keywords.keys() <= {"use_reentrant", "preserve_rng_state"}
        and _is_library_code(checkpoint.func)
    )


_is_library_code = functools.lru_cache(4)(is_library_code)


def trying_first(attempt: Attempt, layers: list[nn.Module], forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Earlier versions of transformers checkpoint a layer around its `forward`. In this call, `attempt` comes first."""
    held = [(it, checkpoint) for it in layers if is_default(checkpoint := vars(it).get(_compat.CHECKPOINT))]
    try:
        for layer, checkpoint in held:
            vars(layer)[_compat.CHECKPOINT] = functools.partial(_try_first, attempt, layer, checkpoint)
        return forward(*args, **kwargs)
    finally:
        for layer, checkpoint in held:
            vars(layer)[_compat.CHECKPOINT] = checkpoint


def _try_first(attempt: Attempt, layer: nn.Module, checkpoint: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = type(layer).__call__ is GradientCheckpointingLayer.__call__ and type(call) is functools.partial
    out = attempt(layer, args, call.keywords) if is_usual and not kwargs else None
    return checkpoint(call, *args, **kwargs) if out is None else out


def checkpointed_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not isinstance(child, GradientCheckpointingLayer):
            yield from checkpointed_layers(child)
        elif child.gradient_checkpointing:
            yield child


def runs_only(wrapper: Wrapper, layer: nn.Module) -> bool:
    """Whether a call of it does. That may change while its model runs, which hooks it to collect its output."""
    state = state_of(layer)
    if state is None or state.preparations or tuple(state.wrappers.get("forward", ())) != (wrapper,):
        return False
    return is_ours(vars(layer).get("forward")) and not has_hooks(layer)
