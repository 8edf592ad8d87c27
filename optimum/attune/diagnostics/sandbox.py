"""Runs a model and then puts everything back, without holding a second copy of its weights."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..backends.devices import is_plain
from .reachable import has_attributes, reachable
from .tracing import Operation, held_tensors, memory_of

# Batch normalisation writes its statistics without saying so. Buffers up to this size are copied beforehand.
_SMALL_BUFFER_BYTES = 2**16


class Journal:
    """An observer of a `Trace`, which copies a known tensor to the host just before it is first written."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._storages = {memory_of(x): x.untyped_storage() for x in tensors if _has_own_memory(x)}
        self._copies: dict[object, torch.UntypedStorage] = {}

    def keep(self, tensor: Tensor) -> None:
        key = memory_of(tensor)
        if key in self._storages and key not in self._copies:
            self._copies[key] = torch.UntypedStorage(self._storages[key].nbytes()).copy_(self._storages[key])

    def original(self, tensor: Tensor) -> Tensor:
        """What this view of memory held at the start."""
        if (copy := self._copies.get(memory_of(tensor))) is None:
            return tensor
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]

    def before(self, operation: Operation) -> None:
        for tensor in operation.written:
            self.keep(tensor)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        pass

    def undo(self) -> None:
        for key, copy in self._copies.items():
            if self._storages[key].nbytes() != copy.nbytes():
                self._storages[key].resize_(copy.nbytes())
            self._storages[key].copy_(copy)


@contextlib.contextmanager
def sandbox(model: nn.Module, inputs: object = None) -> Iterator[Journal]:
    """Undo what the block does to `model`, `inputs` and the random state. Writes need the journal in a `Trace`."""
    values = [value for _, value in reachable([("", inputs), *(("", module) for module in model.modules())])]
    tensors = [value for value in values if isinstance(value, Tensor)]
    journal = Journal(tensors)
    with ExitStack() as undo:
        _keep_random_state(undo, {tensor.device for tensor in tensors})
        for value in values:
            _keep(undo, value)
        undo.callback(journal.undo)
        undo.callback(torch.clear_autocast_cache)
        for module, name, tensor in held_tensors(model):
            if name in module._buffers and _has_own_memory(tensor) and tensor.nbytes <= _SMALL_BUFFER_BYTES:
                journal.keep(tensor)
        yield journal


def stand_in_parameters(model: nn.Module) -> None:
    """In a sandbox, replace the parameters by new ones on the same memory, which drop each gradient when it arrives.

    Hooks on the real ones, such as DDP's or an optimizer's, then stay silent. A wholly frozen model is unfrozen.
    """
    is_frozen = not any(parameter.requires_grad for parameter in model.parameters())
    stand_ins: dict[int, Tensor] = {}
    for parameter in model.parameters():
        if isinstance(parameter, nn.Parameter) and is_plain(parameter):
            trains = parameter.requires_grad or (is_frozen and parameter.is_floating_point())
            stand_in = stand_ins[id(parameter)] = nn.Parameter(parameter.data, trains)
            vars(stand_in).update(vars(parameter))
            if trains:
                stand_in.register_post_accumulate_grad_hook(lambda it: setattr(it, "grad", None))
    for module, name, tensor in held_tensors(model):
        if name in module._parameters:
            module._parameters[name] = stand_ins.get(id(tensor), tensor)  # type: ignore[assignment]


def _has_own_memory(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and not tensor.is_meta and not hasattr(tensor, "__tensor_flatten__")


def _keep_random_state(undo: ExitStack, devices: set[torch.device]) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(numpy.random.set_state, numpy.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        library = getattr(torch, device.type, None)
        if library is not None and hasattr(library, "get_rng_state"):
            undo.callback(library.set_rng_state, library.get_rng_state(device), device)


def _keep(undo: ExitStack, value: Any) -> None:
    if isinstance(value, Tensor):
        _keep_tensor(undo, value)
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, (dict, list, set, deque)):
        undo.callback(_refill, value, _contents(value))
    if has_attributes(value):
        undo.callback(_refill, vars(value), _contents(vars(value)))


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for key in container for part in (key, dict.get(container, key))]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _keep_tensor(undo: ExitStack, tensor: Tensor) -> None:
    if tensor.is_inference():
        return
    # The values come back too, so a graph that the caller still holds stays valid.
    undo.callback(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))
    if tensor.is_leaf:
        undo.callback(_restore_leaf, tensor, tensor.data, tensor.grad, tensor.requires_grad)
        tensor.grad = None


def _restore_leaf(tensor: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    base = tensor if tensor._base is None else tensor._base
    if base.grad_fn is not None and not requires_grad:  # State that was written from a graph has joined it.
        base.detach_()
    if _has_own_memory(data) and not (
        tensor.dtype == data.dtype and tensor.device == data.device and tensor.is_set_to(data)
    ):
        tensor.data = data
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = requires_grad, gradient
