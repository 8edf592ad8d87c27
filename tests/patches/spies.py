"""Ways to see what a patched model asks for."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune.backends import registry
from optimum.attune.patches.attention import forward


@contextlib.contextmanager
def attention_calls():
    """The keywords of each call to `ops.attention`, with the backend requested for it as "requested"."""
    calls, attention = [], forward.attention

    def spy(q, k, v, **options):
        calls.append({**options, "requested": registry.requested_name(options["backend"])})
        return attention(q, k, v, **options)

    with mock.patch.object(forward, "attention", spy):
        yield calls


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return func(*args, **(kwargs or {}))
