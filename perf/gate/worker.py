"""One side of the gate: a process that runs today's cases on one revision of the package."""

import gc
import importlib
import importlib.util
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

PACKAGE = "optimum.attune"
METERS = Path(__file__).resolve().parents[2] / "optimum" / "attune" / "benchmarking" / "meters.py"


def _import_file(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _require_only(root: Path) -> None:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if f"{name}.".startswith(f"{PACKAGE}.") else None
        if file and not Path(file).is_relative_to(root):
            raise ImportError(f"{name} came from {file}, which is not the revision under test")


class Worker:
    """The methods are what the gate may ask for."""

    def load(self, root: Path, device: str, threads: int, core: int | None) -> None:
        gc.disable()
        gc.freeze()
        if core is not None:
            os.sched_setaffinity(0, {core})
        torch.set_num_threads(threads)
        # Where objects lie in memory can be worth a percent. Made random, that is noise and not a bias.
        sizes = random.Random()
        self._padding = [bytes(int(2 ** sizes.uniform(3, 13))) for _ in range(sizes.randrange(4000))]
        _require_only(root)
        # By path, since the search path also leads to the checkout, or to an installed copy.
        namespace = importlib.import_module("optimum")
        vars(namespace)["attune"] = _import_file(PACKAGE, root / "optimum" / "attune" / "__init__.py")
        self._root, self._device = root, torch.device(device)
        self._meter = _import_file("gate_meters", METERS).meter_for(device)  # Both sides get the same stopwatch.
        self._cases = importlib.import_module("perf.cases").cases_for(self._device)
        gc.freeze()

    def prepare(self, case: str, rival: str, verify: bool) -> None:
        """Make a benchmark the current one, and warm it up."""
        self._call: Callable[[], Any] = lambda: None
        self._meter.release_memory()
        chosen = self._cases[case].rivals(self._device)[rival]
        self._call = chosen.prepare()
        result = self._call()
        if verify:
            chosen.verify(result)
            self._meter.release_memory()  # The other side needs room too.
        _require_only(self._root)

    def peak_memory(self) -> int | None:
        return self._meter.peak_memory(self._call)

    def sample(self, calls: int) -> float:
        seconds = self._meter.elapsed(self._call, calls, self._meter.own_clock)
        gc.collect(0)
        return seconds

    def share_uncounted(self, seconds: float) -> float:
        """Keep a core busy for so long. Returns the share of the time that the stopwatch left out."""
        start, own_start, work_start = time.perf_counter(), self._meter.own_clock(), time.thread_time()
        while time.thread_time() - work_start < seconds:
            pass
        return 1 - (self._meter.own_clock() - own_start) / (time.perf_counter() - start)


def serve(connection: Connection) -> None:
    """Answer each (method, arguments) with (error, result), until the other end closes."""
    os.dup2(2, 1)  # Standard output is for the verdict.
    worker = Worker()
    answer: tuple[str | None, Any]
    try:
        while True:
            method, arguments = connection.recv()
            try:
                answer = (None, getattr(worker, method)(*arguments))
            except Exception as error:
                answer = ("".join(traceback.format_exception_only(error)).strip(), None)
            connection.send(answer)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        return
