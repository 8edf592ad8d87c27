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
    calls, attention, attention_step = [], forward.attention, forward.attention_step

    def spy(q, k, v, **options):
        calls.append({**options, "requested": registry.requested_name(options["backend"])})
        return attention(q, k, v, **options)

    def step_spy(query, key, value, causal, scale, key_mask, backend):
        step = attention_step(query, key, value, causal, scale, key_mask, backend)
        options = dict(attention.__kwdefaults__, causal=causal, scale=scale, key_mask=key_mask, backend=backend)

        def run(*tensors):
            calls.append({**options, "requested": registry.requested_name(backend)})
            return step(*tensors)

        return step and run

    with mock.patch.multiple(forward, attention=spy, attention_step=step_spy):
        yield calls


class HostReads(TorchDispatchMode):
    """Counts the operations that wait for the device, and whole tensors that are handed to NumPy or Python."""

    count = 0

    def __enter__(self):
        self.patches = mock.patch.multiple(torch.Tensor, numpy=self._counted("numpy"), tolist=self._counted("tolist"))
        self.patches.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.stop()
        return super().__exit__(*error)

    def _counted(self, name):
        method = getattr(torch.Tensor, name)

        def counted(tensor, **options):
            self.count += 1
            return method(tensor, **options)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return func(*args, **(kwargs or {}))
