"""HPU graphs. A replay repeats the recorded operations on the recorded memory, and runs none of the caller's Python."""

import contextlib

import torch
from torch.utils._pytree import tree_flatten

from tests.hpu_sim import tensors
from tests.hpu_sim.log import note


class Stream:
    pass


def stream(stream):
    return contextlib.nullcontext()


class HPUGraph:
    """Unlike CUDA's, it also does the work while it records it."""

    def __init__(self):
        if not tensors.IS_LAZY:
            raise RuntimeError("hpu-sim: HPU graphs need lazy mode")
        self.steps = []

    def capture_begin(self, dry_run=False):
        assert not dry_run, "hpu-sim: a dry run is not simulated"
        assert tensors.Capture.steps is None, "hpu-sim: one capture at a time"
        note("capture")
        tensors.Capture.steps = self.steps

    def capture_end(self):
        tensors.Capture.steps = None

    def replay(self, asynchronous=False):
        note("replay")
        with torch.inference_mode(), torch._C._DisableAutocast():
            for step in self.steps:
                step()

    def reset(self):
        self.steps = []


@contextlib.contextmanager
def graph(hpu_graph, stream=None, dry_run=False):
    hpu_graph.capture_begin(dry_run)
    try:
        yield
    finally:
        hpu_graph.capture_end()


def wrap_in_hpu_graph(module):
    """A graph for each kind of call, kept for good. Tensors count by their shape, and other objects by their hash."""
    forward, graphs = module.forward, {}

    def replaying(*args, **kwargs):
        leaves, layout = tree_flatten((args, kwargs))
        key = str(layout), *(it.shape if torch.is_tensor(it) else hash(it) for it in leaves)
        if key not in graphs:
            with graph(recorded := HPUGraph()):
                graphs[key] = recorded, leaves, forward(*args, **kwargs)
            return graphs[key][2]
        recorded, inputs, outputs = graphs[key]
        for kept, given in zip(inputs, leaves, strict=True):
            if torch.is_tensor(kept):
                kept.copy_(given)
        recorded.replay()
        return outputs

    module.forward = replaying
    return module
