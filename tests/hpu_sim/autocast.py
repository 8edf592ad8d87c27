"""Autocast with the bridge's lists. Unlike CUDA's, it lowers elementwise products, means, norms and softmax."""

import functools

import torch

from tests.hpu_sim.log import note_lowering
from tests.hpu_sim.tensors import mapped

_LOWERED = "addmm baddbmm bmm conv1d conv2d dropout linear matmul mean mm mul mv softmax log_softmax"
_LOWERED_FIRST = "layer_norm group_norm"
_WIDENED = "cross_entropy_loss div embedding exp expm1 log log1p logsumexp nll_loss pow reciprocal rsqrt softplus topk"
_KEY = "AutocastPrivateUse1"
_ONLY_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))


def _cast_and_run(op, dtype, count, *args, **kwargs):
    def cast(x):
        if x.is_cpu or not x.is_floating_point():
            return x
        if x.dtype.itemsize > dtype.itemsize:
            note_lowering(op)
        return x.to(dtype)

    with torch._C._ExcludeDispatchKeyGuard(_ONLY_AUTOCAST):
        return op(*mapped(cast, args[:count]), *args[count:], **kwargs)


def register():
    global _libraries  # Kernels last as long as their library.
    others, listed = _libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    rules = (_LOWERED, torch.bfloat16, 9), (_LOWERED_FIRST, torch.bfloat16, 1), (_WIDENED, torch.float32, 9)
    for names, dtype, count in rules:
        for packet in (getattr(torch.ops.aten, name) for name in names.split()):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                    listed.impl(op, functools.partial(_cast_and_run, op, dtype, count), _KEY)
