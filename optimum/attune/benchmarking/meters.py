"""How work on each type of device is measured: waiting for it, its peak memory, and the hardware's name.

The meters import nothing from the package, so that the timing gate can measure any revision with them.
"""

import contextlib
import ctypes
import gc
import importlib
import platform
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch


class Meter:
    """Measures any device that has a torch device module. A subclass adds what is particular to one type."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = getattr(torch, device.type, None)

    def synchronize(self) -> None:
        """Wait until the device has finished all the work that it was given."""
        if self._module is not None:
            self._module.synchronize(self.device)

    def hardware(self) -> str:
        """The model name of the device."""
        name = getattr(self._module, "get_device_name", None)
        return name(self.device) if name else self.device.type

    def peak_memory(self, call: Callable[[], object]) -> int | None:
        """Run `call` once. The most bytes that it held at a time, beyond those held before; None if unknown."""
        module = self._module
        if module is None or not hasattr(module, "max_memory_allocated"):
            call()
            return None
        self.synchronize()
        module.reset_peak_memory_stats(self.device)
        before = module.memory_allocated(self.device)
        call()
        self.synchronize()
        return module.max_memory_allocated(self.device) - before

    def growth(self, call: Callable[[], object]) -> int:
        """Run `call` once. How many more bytes the allocator cannot hand back after it, as a graph's."""
        reserved = getattr(self._module, "memory_reserved", None) if self.device.type == "cuda" else None
        self.release_memory()
        before = reserved(self.device) if reserved else 0
        call()
        self.release_memory()
        return max(0, reserved(self.device) - before) if reserved else 0

    def release_memory(self) -> None:
        """Collect garbage, and hand back the memory that the allocator keeps for reuse."""
        gc.collect()
        if self._module is not None and hasattr(self._module, "empty_cache"):
            self._module.empty_cache()

    def own_clock(self) -> float:
        """Seconds on a clock that stops, where that can be known, while other programs hold up the work."""
        return time.perf_counter()

    def elapsed(
        self, call: Callable[[], object], repeats: int = 1, clock: Callable[[], float] = time.perf_counter
    ) -> float:
        """Seconds per call, over `repeats` back-to-back calls between two synchronisations."""
        self.synchronize()
        start = clock()
        for _ in range(repeats):
            call()
        self.synchronize()
        return (clock() - start) / repeats


class CpuMeter(Meter):
    def synchronize(self) -> None:
        pass

    def hardware(self) -> str:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if platform.system() == "Darwin":
                return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
            for line in Path("/proc/cpuinfo").read_text().splitlines():
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
        return platform.processor() or platform.machine()

    def peak_memory(self, call: Callable[[], object]) -> int | None:
        # torch keeps no statistics for the CPU, so this is the growth of resident memory, known on Linux only.
        try:
            ctypes.CDLL(None).malloc_trim(0)  # Else the call would reuse freed memory unseen.
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            before = _resident_high_water()
        except (AttributeError, OSError, TypeError, IndexError):
            call()
            return None
        call()
        return max(_resident_high_water() - before, 0)

    def own_clock(self) -> float:
        # Unlike CPU time, this still counts sleeps and waits for locks. With several threads it would undercount.
        if torch.get_num_threads() > 1:
            return time.perf_counter()
        while True:
            waited = _seconds_waited_for_a_core()
            now = time.perf_counter()
            if _seconds_waited_for_a_core() == waited:
                return now - waited


class HpuMeter(Meter):
    """Gaudi's functions take no device: a process has one card."""

    def __init__(self, device: torch.device) -> None:
        self._mark_step = importlib.import_module("habana_frameworks.torch.core").mark_step  # Creates torch.hpu.
        super().__init__(device)
        self._hpu = torch.hpu  # type: ignore[attr-defined]

    def synchronize(self) -> None:
        self._mark_step()
        self._hpu.synchronize()

    def hardware(self) -> str:
        return self._hpu.get_device_name()

    def peak_memory(self, call: Callable[[], object]) -> int | None:
        self.synchronize()
        self._hpu.reset_peak_memory_stats()
        before = self._hpu.memory_allocated()
        self._submitted(call)
        self.synchronize()
        return self._hpu.max_memory_allocated() - before

    def elapsed(
        self, call: Callable[[], object], repeats: int = 1, clock: Callable[[], float] = time.perf_counter
    ) -> float:
        return super().elapsed(lambda: self._submitted(call), repeats, clock)

    def _submitted(self, call: Callable[[], object]) -> object:
        """Lazy mode would join repeated calls into one graph, and skip work whose result is no longer held."""
        result = call()
        self._mark_step()
        return result


def _resident_high_water() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _seconds_waited_for_a_core() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except OSError:
        return 0.0


_METERS: dict[str, type[Meter]] = {"cpu": CpuMeter, "hpu": HpuMeter}


def meter_for(device: torch.device | str) -> Meter:
    device = torch.device(device)
    return _METERS.get(device.type, Meter)(device)


def best_device() -> torch.device:
    """The accelerator if one is present, else the CPU."""
    from .inventory import present_devices

    return torch.device(present_devices()[0].type)
