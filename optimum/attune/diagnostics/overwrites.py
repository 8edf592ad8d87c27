"""Finds each tensor that is written between being saved for the backward pass and being read by it."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends import devices
from .faults import Fault
from .reachable import reachable
from .sites import Site, Sites
from .tracing import Operation, held_tensors, memory_of

_ERROR = 'Backward fails with "modified by an inplace operation"'
_NEW_TENSOR = "Compute a new tensor instead of writing into this one, as in `x = x + y` for `x += y`."
_NEW_STATE = (
    "Store each new state as a new tensor instead of writing into the old one. "
    "Until then, pass use_cache=False and carry no state into a pass that needs gradients."
)
_OUT_OF_BROADCAST = (
    "If it never changes, make it a Python number, or build it in `forward`. Otherwise run both batches "
    "in one forward pass, or give DistributedDataParallel broadcast_buffers=False."
)
_KEEP_STATISTICS = (
    "These statistics are real state, and must stay buffers. Run both batches in one forward pass, "
    "use SyncBatchNorm, or give DistributedDataParallel broadcast_buffers=False."
)


class _Write(NamedTuple):
    operation: str
    site: Site


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    site: Site
    writes: int  # how many its memory had seen
    broadcasts: int


class _Overwrite(NamedTuple):
    memory: object
    saved_at: Site
    write: _Write | None  # None for the broadcast


class Overwrites:
    """An observer of a `Trace`. It stands in for autograd's version check, which would stop at the first fault."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._writes: dict[object, list[_Write]] = defaultdict(list)
        self._broadcasts: dict[object, int] = defaultdict(int)
        self._held: dict[object, tuple[nn.Module, str]] = {}
        self._states: dict[object, tuple[str, str]] = {}
        self._found: list[_Overwrite] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield

    def broadcast(self, buffers: list[Tensor]) -> None:
        """What DDP's broadcast does on a rank whose buffers are already right."""
        self._name_held_tensors()
        for buffer in buffers:
            torch.autograd.graph.increment_version(buffer)
            self._broadcasts[memory_of(buffer)] += 1

    def name_state(self, name: str, state: object) -> None:
        for expression, value in reachable([(name, state)]):
            if isinstance(value, Tensor):
                self._states.setdefault(memory_of(value), (name, expression))

    def before(self, operation: Operation) -> None:
        for tensor in operation.written:
            self._writes[memory_of(tensor)].append(_Write(operation.name, operation.site))

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        pass

    def faults(self) -> list[Fault]:
        self._name_held_tensors()
        faults, reported = [], set()
        for found in reversed(self._found):  # in the order of the forward pass
            if (found.memory, found.write) not in reported:
                reported.add((found.memory, found.write))
                faults.append(self._broadcast(found) if found.write is None else self._in_place(found, found.write))
        return faults

    def _name_held_tensors(self) -> None:
        for module, name, tensor in held_tensors(self._sites.model):
            self._held.setdefault(memory_of(tensor), (module, name))

    def _pack(self, tensor: Tensor) -> _Saved:
        # Below the dispatch mode, where the detached tensor shares the original's version counter.
        with torch._C._DisableTorchDispatch() if devices.is_plain(tensor) else contextlib.nullcontext():
            memory, detached = memory_of(tensor), tensor.detach()
        writes, broadcasts = len(self._writes.get(memory, ())), self._broadcasts.get(memory, 0)
        return _Saved(detached, detached._version, self._sites.here(), writes, broadcasts)

    def _unpack(self, saved: _Saved) -> Tensor:
        if changes := saved.tensor._version - saved.version:
            memory = memory_of(saved.tensor)
            write = None
            if changes > self._broadcasts.get(memory, 0) - saved.broadcasts:
                # A kernel outside torch can only declare its write.
                write = next(iter(self._writes[memory][saved.writes :]), _Write("a custom kernel", saved.site))
            self._found.append(_Overwrite(memory, saved.site, write))
        return saved.tensor

    def _in_place(self, found: _Overwrite, write: _Write) -> Fault:
        subject, what, remedy, key = write.operation, "a tensor", _NEW_TENSOR, None
        if found.memory in self._held:
            subject = self._held[found.memory][1]
            what = f"`{subject}`"
        elif found.memory in self._states:
            subject, expression = self._states[found.memory]
            what, remedy, key = f"`{expression}`", _NEW_STATE, (type(write.site.module), subject)
        cause = (
            f"`{write.operation}` writes in place into {what}, which {found.saved_at} "
            f"had saved for the backward pass, whole or as a view. {_ERROR}."
        )
        return Fault(self._sites.finding(write.site, kind="in-place", subject=subject, cause=cause, remedy=remedy), key)

    def _broadcast(self, found: _Overwrite) -> Fault:
        module, name = self._held[found.memory]
        cause = (
            "This line saves a buffer for the backward pass, and DistributedDataParallel overwrites every buffer "
            f"before the next forward pass. {_ERROR} after two forward passes, up to torch 2.11. "
            "Later versions raise nothing, and use the overwritten values."
        )
        remedy = _KEEP_STATISTICS if isinstance(module, nn.modules.batchnorm._NormBase) else _OUT_OF_BROADCAST
        site = found.saved_at._replace(module=module)
        finding = self._sites.finding(site, kind="ddp-buffer", subject=name, cause=cause, remedy=remedy)
        return Fault(finding, type(module) if remedy is _KEEP_STATISTICS else None)
