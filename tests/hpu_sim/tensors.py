"""Renames torch's PrivateUse1 device to "hpu", and runs its operations on the CPU.

Its tensors are plain `torch.Tensor`s, as on a card, whose storage points at host memory.
"""

import functools
import os

import torch

from tests.hpu_sim.log import ALLOCATIONS, COPIES, INDEXING, Memory, note_operation

IS_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"  # Fixed at import, as on a card.
CPU = torch.device("cpu")
_UNDEFINED = -(2**30)  # Absurd enough to show if it is used, and within int32.
aten, Key = torch.ops.aten, torch._C.DispatchKey
_set = functools.partial(aten.set_.source_Storage_storage_offset._op_dk, Key.CPU)


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if tensor.is_cpu:
        return tensor
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    return _set(torch.empty(0, dtype=tensor.dtype), storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_card(host, tensor=None):
    """The same memory as an hpu tensor: a new one, or `tensor`, which an operation has resized."""
    if host.dtype == torch.float64:
        raise TypeError("hpu-sim: a Gaudi would silently hold this float64 as float32")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _set(tensor, _storage_on_card(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())


def _storage_on_card(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("hpu", 0), memory.nbytes())
    storage.host = memory
    Memory.add(storage)
    return storage


def _clone_storage(storage, stock=torch.UntypedStorage.clone):
    """For deepcopy. torch would ask the device's allocator, and there is none."""
    return _storage_on_card(stock(storage.host)) if hasattr(storage, "host") else stock(storage)


def _mapped(function, x):
    """Operations' arguments are tensors and flat lists. pytree would take most of the simulator's time."""
    if isinstance(x, (list, tuple)):
        return type(x)([_mapped(function, item) for item in x])
    return function(x) if isinstance(x, torch.Tensor) else x


def _run(op, *args, **kwargs):
    pairs, results = [], []

    def lowered(tensor):
        pairs.append((tensor, on_host(tensor)))
        return pairs[-1][1]

    def raised(host):
        if op.overloadpacket in ALLOCATIONS:
            host.fill_(torch.nan if host.is_floating_point() else 0)
        if IS_LAZY and host.dtype == torch.int64 and not torch.equal(host, host.int().long()):
            raise OverflowError(f"hpu-sim: lazy mode computes int64 as int32, and {op} overflows that")
        written = next((tensor for tensor, twin in pairs if twin is host), None)
        if written is not None:
            results.append(written if written.shape == host.shape else on_card(host, written))
        else:
            results.append(host if stays_on_host else on_card(host))
        return results[-1]

    host_args = _mapped(lowered, args)
    host_kwargs = {name: _mapped(lowered, value) for name, value in kwargs.items()}
    stays_on_host = kwargs.get("device") == CPU
    if kwargs.get("device") is not None:
        host_kwargs["device"] = CPU
    tensors = [tensor for tensor, _ in pairs]
    _refuse_mixed_devices(op, args, tensors)
    if op.overloadpacket is aten.gather and args[0].dtype == torch.int64:
        raise TypeError("hpu-sim: gather on int64 data has failed to compile on a Gaudi")
    result = _mapped(raised, _ON_HOST.get(op, op)(*host_args, **host_kwargs))
    note_operation(op, args, tensors, results)
    return result


def _histc(x, *args, **kwargs):
    """Mixtures of experts count integers on every device but the CPU, which has no such kernel."""
    return torch.histc(x.float(), *args, **kwargs).to(x.dtype)


def _to_copy(x, **kwargs):
    """No device defines the integer of an infinity. T5 makes some and discards them, which is no overflow."""
    if x.is_floating_point() and kwargs.get("dtype") == torch.int64:
        x = x.double().nan_to_num(nan=_UNDEFINED, posinf=_UNDEFINED, neginf=_UNDEFINED)
    return aten._to_copy.default(x, **kwargs)


_ON_HOST = {aten.histc.default: _histc, aten._to_copy.default: _to_copy}


def _refuse_mixed_devices(op, args, tensors):
    if op in INDEXING and not args[0].is_cpu:  # Indices may be on the host.
        tensors = [x for x in args[2:] if isinstance(x, torch.Tensor)]
    if op not in COPIES and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"hpu-sim: {op} expected all tensors to be on the same device, but got cpu and hpu")


def _kernel(op):
    """None for an operation that torch builds from others, on any device."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if op.is_view or op.overloadpacket in (aten.set_, aten._unsafe_view):  # These touch no memory.
        return functools.partial(op._op_dk, Key.CPU) if has(Key.CPU) else None
    if has(Key.CompositeImplicitAutograd) or (torch.Tag.inplace_view in op.tags and not has(Key.CPU)):
        return None
    return functools.partial(_run, op)


def register(device_module):
    """Make "hpu" a device, with `device_module` as `torch.hpu`. This cannot be undone."""
    global _kernels  # Kernels last as long as their library.
    setup = getattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend", None)
    if setup is None:
        raise RuntimeError(f"torch {torch.__version__} cannot define a device in Python")
    setup("hpu", device_module)
    torch.__future__.set_swap_module_params_on_conversion(True)  # Otherwise Module.to() unties weights.
    torch.UntypedStorage.clone = _clone_storage
    _kernels = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if kernel := _kernel(op):
                _kernels.impl(op, kernel, "PrivateUse1")
