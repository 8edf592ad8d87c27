"""The arguments of one call of a transformers model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CONSTANTS = (type(None), bool, int, float, str)
_INTEGERS = (torch.int64, torch.int32)


@functools.lru_cache(maxsize=256)
def _positional(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(forward).parameters.values()
    return tuple(it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD)[1:]


@torch.compiler.assume_constant_result
def _parameters(kind: Any) -> tuple[str, ...]:
    return _positional(kind.forward)


def parameters_of(module: object) -> tuple[str, ...]:
    """Those of its class's `forward` that can be given by position."""
    return _parameters(type(module))


def by_name(module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments in a new dictionary; None if they are wrong, which `forward` will say best."""
    if not args:
        return dict(kwargs)
    named = dict(zip(parameters_of(module), args, strict=False), **kwargs)
    return named if len(named) == len(args) + len(kwargs) else None


def is_one_token(kwargs: dict[str, Any]) -> bool:
    """A quick way out for `generate`'s steps."""
    ids = kwargs.get("input_ids")
    return type(ids) is Tensor and ids.ndim == 2 and ids.shape[1] == 1


def is_table(x: object, batch: int, length: int) -> bool:
    """Whether it holds an integer for each token, or for each token of one row."""
    return isinstance(x, Tensor) and x.dtype in _INTEGERS and (x.shape == (batch, length) or x.shape == (1, length))


def passed_cache(inputs: dict[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def whole_sequences(inputs: dict[str, Any]) -> Tensor | None:
    """The ids or embeddings of a call on several tokens, with a mask and positions that go token by token."""
    ids, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
    tokens, axes = (ids, 2) if embeddings is None else (embeddings, 3)
    if not isinstance(tokens, Tensor) or tokens.ndim != axes or (ids is not None and embeddings is not None):
        return None
    batch, length = tokens.shape[:2]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if (
        length < 2
        or batch == 0
        or (mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch, length)))
    ):
        return None
    if positions is not None and not is_table(positions[0] if has_axes(positions) else positions, batch, length):
        return None
    return tokens if inputs.get("is_causal") is None and inputs.get("encoder_hidden_states") is None else None


def has_axes(positions: object) -> bool:
    """Whether they are `[axes, B, T]`, as with images. Such positions mark no documents."""
    return isinstance(positions, Tensor) and positions.ndim == 3
