"""Renames torch's PrivateUse1 device to "hpu", and runs its operations on the CPU.

Its tensors are plain `torch.Tensor`s, as on a card, whose storage points at host memory.
"""

import functools
import os

import torch

from tests.hpu_sim.log import ALLOCATIONS, COPIES, INDEXING, Memory, is_read, note, note_operation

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
    host = _set(torch.empty(0, dtype=tensor.dtype), storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return host.conj() if tensor.is_conj() else host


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


def mapped(function, x):
    """Operations' arguments are tensors and flat lists. pytree would take most of the simulator's time."""
    if isinstance(x, (list, tuple)):
        return type(x)([mapped(function, item) for item in x])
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

    host_args = mapped(lowered, args)
    host_kwargs = {name: mapped(lowered, value) for name, value in kwargs.items()}
    stays_on_host = kwargs.get("device") == CPU
    if kwargs.get("device") is not None:
        host_kwargs["device"] = CPU
    tensors = [tensor for tensor, _ in pairs]
    _refuse_mixed_devices(op, args, tensors)
    if op.overloadpacket is aten.gather and args[0].dtype == torch.int64:
        raise TypeError("hpu-sim: gather on int64 data has failed to compile on a Gaudi")
    compute = functools.partial(_ON_HOST.get(op, op), *host_args, **host_kwargs)
    result = mapped(raised, compute())
    note_operation(op, args, tensors, results)
    if Capture.steps is not None:
        if is_read(op, args, results):
            raise RuntimeError(f"hpu-sim: {op} reads the card, which a replay would not do again")
        if any(x.is_cpu for x in tensors):  # The host's values are those of the recording.
            frozen = mapped(lambda x: x.clone() if x.is_cpu else on_host(x), args)
            compute = functools.partial(compute.func, *frozen, **host_kwargs)
        Capture.add(compute, [] if op._schema.is_mutable else results)
    return result


class Capture:
    steps = None  # those of the HPU graph that is being recorded

    @classmethod
    def add(cls, compute, results):
        places = [on_host(x) for x in results]

        def step():
            values = compute()
            for place, value in zip(places, [values] if torch.is_tensor(values) else values or (), strict=False):
                place.copy_(value)

        cls.steps.append(step)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, function, *tensors):
        ctx.save_for_backward(*tensors)
        ctx.label, ctx.function = name, function
        note(name, tuple(x if x is None else (x.shape, x.dtype) for x in tensors))
        compute = functools.partial(function, *mapped(on_host, tensors))
        result = on_card(compute())
        if Capture.steps is not None:
            Capture.add(compute, [result])
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, d_out):
        wanted = ctx.needs_input_grad[2:]
        inputs = mapped(lambda x: on_host(x).detach(), ctx.saved_tensors)
        leaves = [x.requires_grad_() for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        note(f"{ctx.label} backward", (d_out.shape,))
        with torch.enable_grad():
            gradients = iter(torch.autograd.grad(ctx.function(*inputs), leaves, on_host(d_out)))
        return None, None, *(on_card(next(gradients)) if is_wanted else None for is_wanted in wanted)


fused = _Fused.apply  # One operation of the bridge's, from its name and a function of CPU tensors. It saves them all.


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
