"""What torchrun starts: many runs of the examples in one process group, since each process takes seconds to import."""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, DistributedType, PartialState

from tests.examples.running import run


@contextmanager
def fsdp_on_cpus():
    """accelerate has a list of devices on which it uses FSDP, and the CPU is not on it, though torch shards there.

    This selects FSDP as accelerate does for a listed device. Sharding, gloo's collectives and checkpoints are real.
    """
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with mock.patch.object(AcceleratorState, "__init__", with_fsdp):
        yield


@contextmanager
def one_process_group():
    """The first example to run makes it, in its own way."""
    join, barrier = dist.init_process_group, dist.barrier
    with mock.patch.multiple(
        dist,
        init_process_group=lambda *args, **kwargs: dist.is_initialized() or join(*args, **kwargs),
        destroy_process_group=lambda *_: dist.barrier(),
        # accelerate names a GPU for each process, though over gloo they may share one.
        barrier=lambda *args, **kwargs: barrier(*args, **{} if dist.get_backend() == "gloo" else kwargs),
    ):
        yield
    dist.destroy_process_group()


def main(folder):
    results = {}
    with one_process_group():
        for name, job in json.loads((folder / "jobs.json").read_text()).items():
            with ExitStack() as stack:
                if job.pop("fsdp_on_cpus", False):
                    stack.enter_context(fsdp_on_cpus())
                try:
                    results[name] = run(*job.pop("arguments"), **job)
                except RuntimeError as error:
                    if not job.get("stock"):
                        raise
                    results[name] = {"error": str(error)}
        torch.save(results, folder / f"rank-{dist.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
