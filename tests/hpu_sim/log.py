"""What a card would have had to do."""

import contextlib
import dataclasses
import sys
import weakref

import torch

aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
COPIES = (aten._to_copy.default, aten.copy_.default)
ALLOCATIONS = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)


@dataclasses.dataclass
class Log:
    reads: list = dataclasses.field(default_factory=list)  # For each wait of the host, the module that caused it.
    shapes: set = dataclasses.field(default_factory=set)  # Operations with their shapes: each is a compilation.
    events: list = dataclasses.field(default_factory=list)  # Operations' names and "mark_step", in order.


_logs = []


@contextlib.contextmanager
def logged():
    _logs.append(log := Log())
    try:
        yield log
    finally:
        _logs.pop()


def note(event, shapes=None):
    for log in _logs:
        log.events.append(event)
        if shapes is not None:
            log.shapes.add((event, shapes))


def note_operation(op, args, tensors, results):
    """Allocations and transfers compile nothing."""
    if not _logs or op.overloadpacket in ALLOCATIONS:
        return
    is_transfer = op in COPIES and any(x.is_cpu for x in tensors + results)
    note(str(op), None if is_transfer else tuple((x.shape, x.dtype) for x in tensors + results))
    if op in INDEXING:
        reads = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if reads or (is_transfer and results[0].is_cpu):
        frame = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].startswith(("torch.", "tests.hpu_sim.tensors", __name__)):
            frame = frame.f_back
        for log in _logs:
            log.reads.append(frame.f_globals["__name__"])


class Memory:
    """Bytes held on the device."""

    held = peak = 0

    @classmethod
    def add(cls, storage):
        cls.held += storage.nbytes()
        cls.peak = max(cls.peak, cls.held)
        weakref.finalize(storage, cls._free, storage.nbytes())

    @classmethod
    def _free(cls, size):
        cls.held -= size
