"""The devices that are present, and what each is usually asked to do."""

import torch

from ..backends.hpu import bridge

CPU = torch.device("cpu")


def present_devices() -> list[torch.device]:
    """Each accelerator, then the CPU."""
    # torch does not know of a Gaudi until its bridge is loaded, and a process uses one card.
    if not isinstance(bridge.find(), str):
        return [torch.device("hpu", 0), CPU]
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return [CPU]
    return [*(torch.device(kind.type, index) for index in range(torch.accelerator.device_count())), CPU]


def absence(name: str) -> str:
    """Why no present device has this name."""
    why = bridge.known_failure() if name.partition(":")[0] == "hpu" else None
    return f"there is no {name!r}{f' ({why})' if why else ''}; the devices are {', '.join(map(str, present_devices()))}"


def usual_dtype(device: torch.device) -> torch.dtype:
    """The type that models are commonly run in on this device."""
    if device.type == "cpu":
        return torch.float32
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float16
    return torch.bfloat16


def own_memory(device: torch.device) -> tuple[int, int] | None:
    """Free and total bytes of a device that has memory of its own; None for one that shares the host's."""
    memory_info = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return memory_info(device) if memory_info else None
