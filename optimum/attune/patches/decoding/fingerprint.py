"""All that a recorded step freezes about a model: its code, its Python values and where its tensors lie.

Tensors' contents are left out, since a replay reads them anew.
"""

import functools
import inspect
import sys
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import GenerationConfig, PreTrainedConfig

from ...backends.registry import all_backends, requested_name
from ...runtime import graphs
from ..layers.known import calls_are_intercepted, out_of_module

_OURS = "optimum.attune."
# Code that does the same for every token. Any other may count, log or branch, so it has to run each time.
_STEADY = (
    *("torch.nn.modules.", "transformers.models.", "transformers.activations", "transformers.pytorch_utils"),
    *("transformers.utils.output_capturing", "peft.tuners.lora.layer", "peft.tuners.lora.dora", "peft.utils.other"),
    "transformers.modeling_utils",  # the hook that gradient checkpointing puts on the embeddings
    _OURS,
)
_LIBRARIES = frozenset({"torch", "transformers", "peft", "kernels", *sys.stdlib_module_names})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_PLAIN = (nn.Parameter, Tensor)
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, type, FunctionType})


def fingerprint(model: nn.Module, device: torch.device) -> list[object] | None:
    """None if a replay would skip something that has to happen at every token, such as a hook."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    if torch._C._len_torch_dispatch_stack() or calls_are_intercepted():
        return None
    found: list[object] = [device, graphs.settings(device), requested_name(), *all_backends().values()]
    seen: set[int] = set()
    kinds: set[Any] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        fields = vars(module)
        kind: Any = type(module)
        if not _is_steady_class(kind, kind.forward) or not _has_steady_code(fields, kind):
            return None
        kinds.add(kind)
        found += path, kind, kind.forward
        for name, tensor in (*fields["_parameters"].items(), *fields["_buffers"].items()):
            if tensor is not None:
                if type(tensor) not in _PLAIN or tensor.device != device:
                    return None
                found += name, _place(tensor)
        for name, value in fields.items():
            if name not in _BOOKKEEPING:
                found += name, value if type(value) in _SCALARS else _frozen(value, device, seen)
    return found if all(is_library_code(kind.forward) for kind in kinds) else None


def is_library_code(function: Any) -> bool:
    """Whether no other code stands in for it, wraps it, or has replaced a function that a model's file calls in it."""
    queue = [_function(function)]
    for code in queue:
        home = _home(code)
        if home.partition(".")[0] not in _LIBRARIES and not home.startswith(_OURS):
            return False
        reached = [getattr(code, "__wrapped__", None)]
        if isinstance(code, FunctionType) and home.startswith("transformers.models."):
            reached += (out_of_module(code.__globals__.get(name)) for name in code.__code__.co_names)
        queue += (it for it in map(_function, reached) if isinstance(it, FunctionType) and it not in queue)
    return True


@functools.lru_cache(maxsize=256)
def _is_steady_class(kind: type, forward: Any) -> bool:
    return kind.__module__.startswith(_STEADY) and getattr(forward, "__module__", "").startswith(_STEADY)


def _has_steady_code(fields: dict[str, Any], kind: Any) -> bool:
    code = [*fields["_forward_pre_hooks"].values(), *fields["_forward_hooks"].values()]
    if "forward" in fields and _function(own := _without_autocast(fields)) is not kind.forward:
        code.append(own)
    return fields.get("_compiled_call_impl") is None and (not code or all(_home(it).startswith(_STEADY) for it in code))


def _without_autocast(fields: dict[str, Any]) -> Any:
    """accelerate's mixed precision wraps `forward`, and notes what it found there."""
    forward, original = fields["forward"], fields.get("_original_forward")
    is_accelerates = original is not None and _home(forward).startswith("accelerate.")
    return original if is_accelerates and _innermost(forward) is _innermost(original) else forward


def _innermost(code: Any) -> Any:
    return _function(inspect.unwrap(_function(code)))


def _function(code: Any) -> Any:
    while isinstance(code, (functools.partial, MethodType)):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def _home(code: Any) -> str:
    """A wrapper takes on the `__module__` of what it wraps, but keeps its own globals."""
    code = _function(code)
    return code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else type(code).__module__


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _frozen(value: Any, device: torch.device, seen: set[int]) -> object:
    """A value to compare, which keeps no tensor or module alive."""
    if type(value) in _SCALARS:
        return value
    if id(value) in seen:
        return id(value)
    if isinstance(value, dict):
        return [(key, _frozen(item, device, seen)) for key, item in value.items()]
    if isinstance(value, Tensor):
        if value.device != device and value.ndim == 0 and not value.is_meta:
            return value.item()  # Kernels are handed its value.
        return _place(value)
    if isinstance(value, (list, tuple, set, frozenset)):
        return [_frozen(item, device, seen) for item in value]
    if isinstance(value, (functools.partial, MethodType)):
        return _frozen(_function(value), device, seen)
    if isinstance(value, GenerationConfig):
        return None
    is_ours = type(value).__module__.startswith(_OURS) and not isinstance(value, nn.Module)
    if is_ours or isinstance(value, PreTrainedConfig):
        seen.add(id(value))
        return _frozen(getattr(value, "__dict__", None), device, seen)
    return type(value), id(value)
