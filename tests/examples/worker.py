"""What torchrun starts: many runs of the examples in one process group, since each process takes seconds to import."""

import json
import os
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
    join = dist.init_process_group
    with mock.patch.multiple(
        dist,
        init_process_group=lambda *args, **kwargs: dist.is_initialized() or join(*args, **kwargs),
        destroy_process_group=lambda *_: dist.barrier(),
    ):
        yield
    dist.destroy_process_group()


def main(folder):
    # accelerate gives DDP and barriers the local rank as a device's number, but the processes may share one GPU.
    if gpus := torch.cuda.device_count():
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)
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
