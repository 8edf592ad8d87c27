"""What a card would have had to do."""

import contextlib
import dataclasses
import itertools
import sys
import weakref

import torch

aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
COPIES = (aten._to_copy.default, aten.copy_.default)
ALLOCATIONS = (aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided)
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NOT_CALLERS = ("torch.", "tests.hpu_sim.tensors", "tests.hpu_sim.autocast", __name__)


@dataclasses.dataclass
class Log:
    reads: list = dataclasses.field(default_factory=list)  # For each wait of the host, the module that caused it.
    fetched: int = 0  # The most elements that one transfer brought to the host.
    shapes: set = dataclasses.field(default_factory=set)  # Operations with their shapes: each is a compilation.
    events: list = dataclasses.field(default_factory=list)  # Operations' names and "mark_step", in order.
    work: list = dataclasses.field(default_factory=list)  # The same, with their shapes.
    masks: list = dataclasses.field(default_factory=list)  # The memory of each square mask given to FusedSDPA.
    lowered: set = dataclasses.field(default_factory=set)  # The modules and operations that autocast took digits from.

    def graphs(self):
        """The distinct graphs that lazy mode would compile: the work between one `mark_step` and the next."""
        runs = itertools.groupby(self.work, key=lambda entry: entry[0] == "mark_step")
        return {tuple(run) for is_end, run in runs if not is_end}

    def square_masks(self):
        return len({storage.data_ptr() for storage in self.masks})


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
        if shapes is not None or event == "mark_step":
            log.work.append((event, shapes))


def note_mask(mask):
    for log in _logs if mask.shape[2] > 1 else ():
        log.masks.append(mask.untyped_storage())


def note_lowering(op):
    for log in _logs:
        log.lowered.add((_caller(), op.overloadpacket.__name__))


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].startswith(_NOT_CALLERS):
        frame = frame.f_back
    return frame.f_globals["__name__"]


def is_read(op, args, results):
    """Whether the host must wait for the operation's values."""
    if op in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _READING.isdisjoint(op.tags) or (op in COPIES and results[0].is_cpu)


def note_operation(op, args, tensors, results):
    """Allocations and transfers compile nothing."""
    if not _logs or op.overloadpacket in ALLOCATIONS:
        return
    is_transfer = op in COPIES and any(x.is_cpu for x in tensors + results)
    note(str(op), None if is_transfer else tuple((x.shape, x.dtype) for x in tensors + results))
    for log in _logs if is_read(op, args, results) else ():
        log.reads.append(_caller())
        log.fetched = max([log.fetched, *(x.numel() for x in results if x.is_cpu)])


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
