"""The software and hardware that a measurement was made on."""

import platform
from importlib import metadata
from typing import Any

import torch

from .inventory import own_memory
from .meters import meter_for

DISTRIBUTIONS = ("optimum-attune", "torch", "transformers", "optimum", "triton")


def versions() -> dict[str, str | None]:
    """Versions by name; None for what is not installed."""
    return {**{name: _installed_version(name) for name in DISTRIBUTIONS}, "python": platform.python_version()}


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def describe(device: torch.device) -> dict[str, Any]:
    """A device with memory of its own is described by that, any other by the host's threads."""
    memory = own_memory(device)
    return {
        "device": str(device),
        "hardware": meter_for(device).hardware(),
        "memory": memory[1] if memory else None,
        "threads": None if memory else torch.get_num_threads(),
    }
