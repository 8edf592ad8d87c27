"""Reads from a model's code how it uses transformers' attention interface and its masks."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from transformers import PreTrainedModel

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
# Every name that plain softmax attention, with the options below, needs. Any other may be something we would drop.
_PLAIN_NAMES = frozenset(
    """F bfloat16 cat contiguous device dropout dtype expand float float32 functional getattr hasattr head_dim
    logsumexp math matmul max maybe_autocast nn num_key_value_groups repeat_kv reshape shape sigmoid sinks size
    softmax sqrt tanh to torch training transpose type unsqueeze values view""".split()  # noqa: SIM905
)
_PLAIN_OPTIONS = frozenset(
    {"dropout", "is_causal", "position_bias", "s_aux", "scaling", "sinks", "sliding_window", "softcap"}
)
_POSITIONAL_ARGUMENTS = 5  # module, query, key, value, mask
_TENSOR_TEST = re.compile(r"isinstance\(\w*mask\w*, \(?(torch\.)?Tensor\b|is_tensor\(\w*mask")


class Usage(NamedTuple):
    """How one class calls the attention interface."""

    eager: Callable[..., Any] | None  # the model's own attention function
    default: str  # the implementation that transformers would choose
    extras: tuple[str, ...]  # what `eager` uses beyond plain softmax attention
    selects_blocks: bool  # block-sparse attention, whose mask the model builds only for eager and sdpa


@functools.cache
def usage_of(module_class: Any) -> Usage | None:
    """None if the class's forward never calls the interface."""
    for function in _reachable_methods(module_class):
        code, namespace = function.__code__, function.__globals__
        if _INTERFACE not in code.co_names:
            continue
        candidates = (namespace.get(name) for name in code.co_names if "eager" in name)
        eager = next((found for found in candidates if isinstance(found, FunctionType)), None)
        return Usage(eager, _default_in(namespace), _extras(eager), "block_indices" in _keywords(code))
    return None


@functools.cache
def tests_mask_type(config_class: Any) -> bool:
    """Whether the code that goes with a config asks if its mask is a tensor: the one use that a `Mask` fails."""
    for base in config_class.__mro__:
        source_module = sys.modules.get(base.__module__.replace(".configuration_", ".modeling_"))
        if source_module is None or base.__module__ == "transformers.configuration_utils":
            continue
        try:
            if _TENSOR_TEST.search(inspect.getsource(source_module)):
                return True
        except (OSError, TypeError):  # built in, or defined at a prompt
            continue
    return False


def _reachable_methods(module_class: type) -> Iterator[FunctionType]:
    """`forward`, and the methods that it may call on the module or through `super()`."""
    queue = [("forward", module_class.__mro__)]
    seen = set()
    for name, classes in queue:
        owner = next((owner for owner in classes if name in vars(owner)), None)
        if owner is None or (owner, name) in seen or not isinstance(vars(owner)[name], FunctionType):
            continue
        seen.add((owner, name))
        function = inspect.unwrap(vars(owner)[name])
        if isinstance(function, FunctionType) and not owner.__module__.startswith("torch."):
            yield function
            inherited = classes[classes.index(owner) + 1 :]
            queue += [
                (used, inherited if used == name else module_class.__mro__) for used in function.__code__.co_names
            ]


def _default_in(namespace: dict[str, Any]) -> str:
    models = [
        found
        for found in namespace.values()
        if isinstance(found, type) and issubclass(found, PreTrainedModel) and found.__module__ == namespace["__name__"]
    ]
    return "sdpa" if any(model._supports_sdpa for model in models) else "eager"


def _extras(eager: FunctionType | None) -> tuple[str, ...]:
    if eager is None:
        return ()
    code = inspect.unwrap(eager).__code__
    options = code.co_varnames[_POSITIONAL_ARGUMENTS : code.co_argcount + code.co_kwonlyargcount]
    return tuple(sorted((set(code.co_names) - _PLAIN_NAMES) | (set(options) - _PLAIN_OPTIONS)))


def _keywords(code: CodeType) -> set[object]:
    return {item for constant in code.co_consts for item in (constant if isinstance(constant, tuple) else (constant,))}
