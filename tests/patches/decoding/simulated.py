"""A simulated CUDA graph for the CPU: it replays the recorded operations, and nothing else.

Python values are frozen, a tensor from outside the step is known by its memory alone, and host reads are refused.
"""

import contextlib
import types
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from optimum.attune.backends import devices
from optimum.attune.runtime import graphs

_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_METHODS = {"tolist", "numpy", "item", "__bool__", "__int__", "__float__"}


class HostReadError(RuntimeError):
    pass


class _Result:
    def __init__(self, index):
        self.index = index


class _Address:
    """As on a device, the graph does not keep this memory alive. Unlike there, using it once it is freed fails."""

    def __init__(self, tensor):
        self.storage = StorageWeakRef(tensor.untyped_storage())
        self.dtype, self.layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self.storage.cdata)
        assert storage is not None, "the graph uses memory that was freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _READING_METHODS:
            raise HostReadError(f"{func.__name__} reads on the host during a capture")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.results, self.places, self.overwritten = [], [], {}, []
        self.fresh = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _READING_TAGS & set(func.tags) and func is not torch.ops.aten.index.Tensor:
            raise HostReadError(f"{func} reads on the host during a capture")
        if func is torch.ops.aten.lift_fresh.default and args[0].ndim:
            raise HostReadError("a tensor is copied from the host during a capture")
        named = dict(zip((it.name for it in func._schema.arguments), args, strict=False), **kwargs)
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                self.overwritten += [(x, x.clone()) for x in tree_leaves(named.get(argument.name)) if x is not None]
        leaves, structure = tree_flatten((args, kwargs))
        self.operations.append((func, [self._frozen(leaf) for leaf in leaves], structure))
        output = func(*args, **kwargs)
        for leaf in tree_leaves(output):
            self.places[id(leaf)] = len(self.results)
            self.results.append(leaf)
        if not any(it.alias_info for it in func._schema.returns) and func is not torch.ops.aten._unsafe_view.default:
            self.fresh += [it for it in tree_leaves(output) if isinstance(it, torch.Tensor)]
        return output

    def _frozen(self, leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return _Result(self.places[id(leaf)]) if id(leaf) in self.places else _Address(leaf)


@contextlib.contextmanager
def counted_graphs(device, record=None, trains=False):
    """Counts captures and replays. The graphs are real on CUDA, and simulated elsewhere."""
    counts, stand_ins = types.SimpleNamespace(captures=0, replays=0), {}
    record = graphs._record if device.type == "cuda" else record or record_operations
    if device.type != "cuda":
        stand_ins = {"some_device_may_replay": lambda: True, "can_replay": lambda device: True}
    if device.type != "cuda" or not trains:
        stand_ins["records_training"] = lambda device: trains

    def counting_record(step, *arguments):
        counts.captures += 1
        replay = record(step, *arguments)

        def counting_replay():
            counts.replays += 1
            replay()

        return counting_replay

    with mock.patch.multiple(graphs, _record=counting_record, **stand_ins):
        yield counts


def record_operations(step, device, pool=None):
    recorder = _Recorder()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            mock.patch.object(devices, "can_read", return_value=False),
            _NoReads(),
            recorder,
        ):
            step()
    finally:
        for tensor, before in reversed(recorder.overwritten):  # A capture runs nothing.
            tensor.data.copy_(before)
    operations, pool = recorder.operations, [] if pool is None else pool
    # A later graph of the pool finds this one's tensors by their memory.
    storages = {it.untyped_storage().data_ptr(): it for it in reversed(recorder.fresh)}
    pool.append([it.detach() for it in storages.values()])
    number, recorded = len(pool) - 1, [it.detach() if isinstance(it, torch.Tensor) else it for it in recorder.results]

    @torch.no_grad()
    def replay():
        for tensor in (it for at, graph in enumerate(pool) if not 0 <= number - at <= 1 for it in graph):
            if tensor.is_floating_point() and 0 not in tensor.stride():  # Graphs of one pool share their memory.
                tensor.data.fill_(torch.nan)
        results = iter(recorded)
        with torch.autocast("cpu", enabled=False):
            for func, leaves, structure in operations:
                leaves = [recorded[it.index] if isinstance(it, _Result) else it for it in leaves]
                args, kwargs = structure.unflatten([it.tensor() if isinstance(it, _Address) else it for it in leaves])
                for new, old in zip(tree_leaves(func(*args, **kwargs)), results, strict=False):
                    if isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
                        old.data.copy_(new)

    return replay
