"""Counts what torch is asked to do, and charges it to the source line that asked."""

import contextlib
import linecache
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .budget import Budget, Cost, Line

_COPIES = frozenset({"_to_copy", "cat", "clone", "constant_pad_nd", "copy_", "lift_fresh_copy", "repeat", "stack"})
# On the host these dispatch nothing; on an accelerator each waits for it. They count the same everywhere.
_UNDISPATCHED_READS = (Tensor.__array__, Tensor.__repr__, Tensor.cpu, Tensor.numpy, Tensor.tolist)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKWARD_ENTRY = "_engine_run_backward"
_UNKNOWN = Line("<torch>", "", "", 0)


@contextlib.contextmanager
def count_budget() -> Iterator[Budget]:
    """Count the operations, copies, host reads and bytes saved for backward of the eager code in the block.

    The work of a backward pass is charged to the forward line that caused it.
    """
    ledger = _Ledger()
    with _Reads(ledger), _Operations(ledger), torch.autograd.graph.saved_tensors_hooks(ledger.pack, _unpack):
        yield ledger.budget


class _Ledger:
    def __init__(self) -> None:
        self.budget = Budget()
        self.is_reading = False  # inside a host read that is already counted
        self._line_of_node: dict[int, Line] = {}
        self._saved: set[StorageWeakRef] = set()
        self._lock = threading.Lock()  # each device has a backward thread

    def charge(self, cost: Cost) -> None:
        line = _calling_line()
        node = torch._C._current_autograd_node()
        if node is not None:
            line = line or self._line_of_node.get(node._sequence_nr()) or Line("<autograd>", node.name(), "", 0)
        elif line is not None:
            # Autograd numbers an operation's node just before it dispatches the operation.
            self._line_of_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, line)
        line = line or _UNKNOWN
        with self._lock:
            self.budget.lines[line] = self.budget.lines.get(line, Cost()) + cost

    def pack(self, tensor: Tensor) -> tuple[Tensor, int]:
        is_parameter = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if not is_parameter and type(tensor) is Tensor and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage.nbytes() and (key := StorageWeakRef(storage)) not in self._saved:
                self._saved.add(key)
                self.charge(Cost(saved_bytes=storage.nbytes()))
        # Below the dispatch mode, where the detached tensor shares the original's version counter.
        with torch._C._DisableTorchDispatch():
            return tensor.detach(), tensor._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Hooks on saved tensors switch autograd's own check off, so it is made here."""
    tensor, version = packed
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a tensor of shape {list(tensor.shape)} is at version {tensor._version}; expected version {version}"
        )
    return tensor


class _Reads(TorchFunctionMode):
    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _UNDISPATCHED_READS:
            return func(*args, **(kwargs or {}))
        self._ledger.charge(Cost(host_reads=1))
        self._ledger.is_reading = True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._ledger.is_reading = False


class _Operations(TorchDispatchMode):
    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, `reshape` and the like arrive whole, with their copies hidden inside.
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        if not self._ledger.is_reading and func.namespace not in ("prim", "profiler") and func._opname != "detach":
            self._ledger.charge(_cost(func, args, kwargs, result))
        return result


def _cost(func: Any, args: tuple, kwargs: dict, result: Any) -> Cost:
    name = func._opname if func.namespace == "aten" else None
    if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
        return Cost(views=1)
    if name not in _COPIES:
        return Cost(operations=1, host_reads=int(_needs_values(func, args, kwargs)))
    source = args[1] if name == "copy_" else args[0]
    to_host = isinstance(source, Tensor) and result.is_cpu and not source.is_cpu
    return Cost(operations=1, copies=1, copied_bytes=result.numel() * result.element_size(), host_reads=int(to_host))


def _needs_values(func: Any, args: tuple, kwargs: dict) -> bool:
    """Whether the host must see tensor values: for the result itself, or to know its shape."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    shape_depends = torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
    return shape_depends or torch.Tag.data_dependent_output in func.tags


def _calling_line() -> Line | None:
    """The innermost line outside torch; None in a backward pass that has called no such code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != _BACKWARD_ENTRY:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module != __name__ and module.partition(".")[0] not in ("torch", "contextlib"):
            # Without source, the number is all that tells lines apart.
            text = linecache.getline(code.co_filename, frame.f_lineno, frame.f_globals).strip()
            return Line(code.co_filename, code.co_name, text or f"line {frame.f_lineno}", frame.f_lineno)
        frame = frame.f_back
    return None
