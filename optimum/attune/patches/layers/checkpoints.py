"""Where a layer's program may take the place of the checkpoint around it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ... import _compat
from ..foreign import has_hooks, is_library_code
from ..methods import is_ours
from ..state import Wrapper, state_of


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


class Postponed(NamedTuple):
    """In place of a layer's `forward`: the checkpoint that its `__call__` was about to open."""

    checkpoint: Any
    call: Callable[..., Any]

    def __call__(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(self.call, *args)


def postponing(fused: Any, layers: list[nn.Module], forward: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Earlier versions of transformers checkpoint a layer around its `forward`. During this call, `fused` is first."""
    held = [(it, vars(it)[_compat.CHECKPOINT]) for it in layers if _runs_only(fused, it)]
    try:
        for layer, checkpoint in held:
            vars(layer)[_compat.CHECKPOINT] = functools.partial(_ask_first, fused, layer, checkpoint)
        return forward(*args, **kwargs)
    finally:
        for layer, checkpoint in held:
            vars(layer)[_compat.CHECKPOINT] = checkpoint


def _ask_first(fused: Any, layer: nn.Module, checkpoint: Any, call: Any, /, *args: Any) -> Any:
    return fused(Postponed(checkpoint, call), layer, *args, **call.keywords)


def checkpointed_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not isinstance(child, GradientCheckpointingLayer):
            yield from checkpointed_layers(child)
        elif child.gradient_checkpointing:
            yield child


def _runs_only(fused: Any, layer: nn.Module) -> bool:
    state = state_of(layer)
    if state is None or state.preparations or tuple(state.wrappers.get("forward", ())) != (fused,):
        return False
    is_bare = type(layer).__call__ is GradientCheckpointingLayer.__call__ and not has_hooks(layer)
    return is_bare and is_ours(vars(layer).get("forward")) and is_default(vars(layer).get(_compat.CHECKPOINT))
