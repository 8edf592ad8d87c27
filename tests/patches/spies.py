"""Ways to see what a patched model asks for."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune.backends import registry
from optimum.attune.patches.attention import forward
from optimum.attune.patches.layers import attention as layer_attention
from optimum.attune.patches.state import state_of


def on_passes(note):
    """In this block, `note(module, q, mask, options)` sees each attention that runs by its passes."""
    inner = layer_attention.passes_for

    def spy(module, q, k, v, mask, options):
        if (passes := inner(module, q, k, v, mask, options)) is not None:
            note(module, q, mask, options)
        return passes

    return mock.patch.object(layer_attention, "passes_for", spy)


@contextlib.contextmanager
def attention_calls():
    """The keywords of each call to `ops.attention`, with the backend requested for it as "requested"."""
    calls, attention, plain_step = [], forward.attention, forward._step

    def spy(q, k, v, **options):
        calls.append({**options, "requested": registry.requested_name(options["backend"])})
        return attention(q, k, v, **options)

    def note(mask, backend, options):
        given = {name: getattr(mask, name) for name in ("causal", "key_mask", "cu_seqlens")}
        given |= {"scale": options["scaling"], "backend": backend, "dropout": options.get("dropout") or 0.0}
        given["window"] = mask.window if (mask.window or mask.key_count) < mask.key_count else None
        calls.append({**attention.__kwdefaults__, **given, "requested": registry.requested_name(backend)})

    def step_spy(query, key, value, mask, backend, options):
        if (step := plain_step(query, key, value, mask, backend, options)) is not None:
            note(mask, backend, options)
        return step

    def passes_spy(module, q, mask, options):
        with registry.use_backend(mask.request.backend):
            note(mask if mask.shared is None else mask.shared[1], state_of(module).options.backend, options)

    with mock.patch.multiple(forward, attention=spy, _step=step_spy), on_passes(passes_spy):
        yield calls


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def host_reads_and_copies():
    """A `HostReads` that also counts whole tensors handed to NumPy or Python."""
    reads = HostReads()

    def counted(method):
        def call(tensor, **options):
            reads.count += 1
            return method(tensor, **options)

        return call

    methods = {name: counted(getattr(torch.Tensor, name)) for name in ("numpy", "tolist")}
    with mock.patch.multiple(torch.Tensor, **methods), reads:
        yield reads
