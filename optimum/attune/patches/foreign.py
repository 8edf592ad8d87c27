"""Finds code in a model that is not its libraries' own. Such code may count, log, or look at the batch's shape."""

import functools
import itertools
import sys
from collections.abc import Container, Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..backends import devices
from .methods import is_ours, is_replaced

_OURS = "optimum.attune."
_LIBRARIES = frozenset({"torch", "transformers", "peft", "kernels", "bitsandbytes", *sys.stdlib_module_names})
# Model files import from these, where they are installed.
_IMPORTED = ("accelerate.", "huggingface_hub.", "causal_conv1d.", "mamba_ssm.", "fla.")
_MODEL_FILES = "transformers.models."
# What transformers collects is the model's result, and sharding passes activations along unread.
COLLECTING = ("transformers.utils.output_capturing",)
SHARDING = ("torch.distributed.fsdp.", _compat.CHECKPOINT_WRAPPERS)
PASSIVE = (*COLLECTING, *SHARDING, "accelerate.hooks", _OURS)
_AROUND_FORWARD = ("forward", _compat.CHECKPOINT, _compat.HOOKED_FORWARD, _compat.FORWARD_BEFORE_AUTOCAST)
# Modules of these files and classes work on each token by itself, as do those of a family that says so.
_TOKEN_WISE_FILES = (
    *("transformers.activations", "transformers.pytorch_utils", "torch.nn.modules.container"),
    *("peft.tuners.lora.", "peft.utils.other", "bitsandbytes.", _OURS, *SHARDING),
)
_TOKEN_WISE_CLASSES = frozenset(
    {nn.Module, nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity}
    | {nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.CrossEntropyLoss}
)


def home(code: Any) -> str:
    """The file that defines it. A wrapper takes on the `__module__` of what it wraps, but keeps its own globals."""
    code = _function(code)
    if isinstance(code, FunctionType):
        return code.__globals__.get("__name__", "")
    return getattr(code, "__module__", None) or type(code).__module__


def is_library_code(code: Any) -> bool:
    """Whether it, and all that it wraps, is a library's."""
    while code is not None:
        if (file := home(code)).partition(".")[0] not in _LIBRARIES and not file.startswith(_OURS):
            return False
        code = getattr(_function(code), "__wrapped__", None)
    return True


def defining_class(kind: type, name: str = "forward") -> Any:
    """transformers gives each subclass of a layer a wrapper of its own, which does not count."""
    owners = [it for it in kind.__mro__ if name in vars(it)]
    inherited = itertools.pairwise(owners)
    return next((it for it, base in inherited if _wrapped(vars(it)[name]) is not vars(base)[name]), owners[-1])


def namespace_of(kind: type) -> dict[str, Any]:
    """That of the file which defines the class's `forward`."""
    return vars(sys.modules.get(defining_class(kind).__module__, object))  # type: ignore[return-value]


def is_stock_class(kind: type) -> bool:
    """Whether its `forward` is a library's, as are the functions of a model's file, which that may call."""
    namespace = namespace_of(kind)
    is_model_file = namespace.get("__name__", "").startswith(_MODEL_FILES)
    return is_library_code(kind.forward) and (not is_model_file or is_stock_file(namespace))  # type: ignore[attr-defined]


def is_stock_file(namespace: dict[str, Any]) -> bool:
    functions = (it for it in namespace.values() if isinstance(it, FunctionType) or _is_loss(it))
    return all(is_library_code(it) or home(it).startswith(_IMPORTED) for it in functions)


def has_hooks(module: nn.Module, harmless: tuple[str, ...] = ()) -> bool:
    """Whether calling the module runs more than its class's `forward` and our patches, `harmless` files apart."""
    fields = vars(module)
    code = [hook for name in _compat.HOOKS for hook in fields[name].values()]
    if (is_replaced(module, "forward") and not _is_autocast_wrapper(fields)) or _compat.HOOKED_FORWARD in fields:
        code.append(fields["forward"])
    is_compiled = fields.get(_compat.COMPILED_CALL) is not None
    harmless += devices.IDLE_HOOKS
    return is_compiled or any(_compat.global_hooks()) or not all(home(it).startswith(harmless) for it in code)


def mixing_reason(modules: Iterable[nn.Module], family: str, among: Container[nn.Module] | None = None) -> str | None:
    """Why these modules, whose family's own work token by token, might need the batch's shape.

    With `among`, the others keep that shape, and need only be a library's.
    """
    kinds: dict[type, bool] = {}
    for module in modules:
        if has_hooks(module, PASSIVE):
            return f"{type(module).__name__} has a hook or a replaced forward"
        if name := foreign_function(module):
            return f"{type(module).__name__}.{name} is not known to work token by token"
        kinds[type(module)] = kinds.get(type(module)) or among is None or module in among
    for kind, is_packed in kinds.items():
        source = defining_class(kind)
        is_known = source in _TOKEN_WISE_CLASSES or source.__module__.startswith((family, *_TOKEN_WISE_FILES))
        if (is_packed and not is_known) or not is_stock_class(kind):
            return f"{kind.__name__} is not known to work token by token"
    return None


def calls_are_intercepted() -> bool:
    """Whether a `TorchFunctionMode` is open, other than ours, which only count, and torch's default device."""
    if torch.compiler.is_compiling() or not _compat.len_torch_function_stack():
        return False
    return not all(
        type(mode).__module__.startswith(("torch.utils._device", _OURS)) for mode in _compat.function_modes()
    )


def operations_are_watched() -> bool:
    """Whether such a mode or a `TorchDispatchMode` is open."""
    return bool(_compat.len_torch_dispatch_stack()) or calls_are_intercepted()


def foreign_function(module: nn.Module) -> str | None:
    """The name of an attribute that the module may call, such as an activation, and that is no library's."""
    for name, value in vars(module).items():
        is_part = callable(value) and not isinstance(value, type) and name not in _AROUND_FORWARD
        if is_part and not is_library_code(value) and not home(value).startswith(_IMPORTED):
            return name
    return None


def _function(code: Any) -> Any:
    while isinstance(code, (functools.partial, MethodType)):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return code


def _wrapped(code: Any) -> Any:
    return getattr(code, "__wrapped__", None) if home(code) == "transformers.modeling_layers" else None


def _is_loss(value: object) -> bool:
    return isinstance(value, type) and value.__name__.endswith("Loss")


def _is_autocast_wrapper(fields: dict[str, Any]) -> bool:
    """accelerate's mixed precision wraps `forward`, and notes what it found there."""
    forward, found = fields["forward"], fields.get(_compat.FORWARD_BEFORE_AUTOCAST)
    is_plain = is_ours(found) or is_library_code(found)
    return found is not None and is_plain and home(forward).startswith("accelerate.")
