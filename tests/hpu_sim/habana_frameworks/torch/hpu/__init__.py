"""`torch.hpu`. Unlike CUDA's, its `synchronize` takes no device, and it has no `empty_cache`."""

import contextlib
import types

import torch

from tests.hpu_sim.log import Memory, note

from .graphs import HPUGraph, Stream, graph, stream, wrap_in_hpu_graph  # noqa: F401

TOTAL_MEMORY = 2**30


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def init():
    """Takes a card, which no other process can then have."""
    note("acquire")


def set_device(device):
    init()


def current_device():
    return 0


def get_device_name(device=None):
    init()
    return "simulated Gaudi"


def is_bf16_supported():
    return True


def synchronize():
    note("synchronize")


def memory_allocated(device=None):
    return Memory.held


def max_memory_allocated(device=None):
    return Memory.peak


def reset_peak_memory_stats(device=None):
    Memory.peak = Memory.held


def mem_get_info(device=None):
    return TOTAL_MEMORY - Memory.held, TOTAL_MEMORY


# What torch itself asks of a device's module. Random numbers come from the CPU's generator.


def manual_seed_all(seed):
    pass


def _is_in_bad_fork():
    return False


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)


random = types.SimpleNamespace(get_rng_state=get_rng_state, set_rng_state=set_rng_state)


def get_amp_supported_dtype():
    return [torch.bfloat16]


def device(index):
    return contextlib.nullcontext()
