"""Shows every operation of a forward and backward pass to observers, with the place that asked for it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from .sites import Site, Sites


class Operation(NamedTuple):
    name: str
    site: Site  # for torch's own backward operations, that of the forward one
    node: str | None  # the autograd node that runs it, in a backward pass
    arguments: list[Any]
    written: list[Tensor]  # the arguments that it changes in place


class Observer(Protocol):
    def before(self, operation: Operation) -> None: ...

    def after(self, operation: Operation, results: list[Tensor]) -> None: ...


class Trace(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, sites: Sites, *observers: Observer) -> None:
        super().__init__()
        self.sites = sites
        self.observers = observers
        self._site_of_node: dict[int, Site] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # Autograd numbers its nodes thread by thread, and compiled code hides its operations.
        with torch.autograd.set_multithreading_enabled(False), torch.compiler.set_stance("force_eager"), self:
            yield

    def site_of(self, node: Any) -> Site:
        """Where the forward pass made an autograd node."""
        return self._site_of_node.get(node._sequence_nr(), Site())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # Its operations on plain tensors come back here.
        kwargs = kwargs or {}
        site, node = self._locate()
        if getattr(func, "is_view", False) or torch.Tag.inplace_view in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        operation = Operation(_name(func), site, node, [*args, *kwargs.values()], _written(func, args, kwargs))
        for observer in self.observers:
            observer.before(operation)
        result = func(*args, **kwargs)
        results = tensors_in([result, operation.written])
        for observer in self.observers:
            observer.after(operation, results)
        return result

    def _locate(self) -> tuple[Site, str | None]:
        site, node = self.sites.here(), torch._C._current_autograd_node()
        if node is None or site.module is not None:  # a forward pass, or a checkpoint that repeats one
            # Autograd numbers an operation's node just before it dispatches the operation.
            self._site_of_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
            return site, None
        forward = self.site_of(node)
        return forward if site.file is None else site._replace(module=forward.module), node.name()


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def local(tensor: Tensor) -> Tensor:
    """The dense tensor that holds this process's values."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def memory_of(tensor: Tensor) -> object:
    """A key that a tensor shares with its views, and that does not keep it alive."""
    tensor = local(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if torch._C._has_storage(tensor) else id(tensor)


def held_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each parameter and buffer with its owner and name."""
    for module in model.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield module, name, tensor


def _name(func: Any) -> str:
    return getattr(func, "_opname", None) or func.name()


def _written(func: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    schema = getattr(func, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    return tensors_in(
        [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )
