"""First calls in fresh processes: to time them with empty kernel caches, or to fill those caches side by side."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor.config

from optimum.attune.benchmarking.meters import meter_for

from .cases import cases_for

CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")
LIMIT_SECONDS = 180
SPARE_CORES = max(1, (os.cpu_count() or 1) - 2)


def _in_a_fresh_process(device: torch.device, case: str, rival: str, variables: dict[str, str]) -> float:
    command = [sys.executable, "-m", __name__, str(device), case, rival]
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads()), **variables}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, timeout=LIMIT_SECONDS
    )
    if done.returncode:
        raise RuntimeError(f"the first call of {rival} on {case} failed:\n{done.stderr[-2000:]}")
    return float(done.stdout.split()[-1])


def cold_seconds(device: torch.device, case: str, rival: str) -> float:
    """The time of a first call when no kernel was ever compiled. Imports and making the inputs are not counted."""
    with tempfile.TemporaryDirectory() as empty:
        return _in_a_fresh_process(device, case, rival, dict.fromkeys(CACHE_VARIABLES, empty))


def fill_caches(device: torch.device, calls: list[tuple[str, str]]) -> None:
    """Compile many rivals' kernels at once. A rival that fails here fails again, aloud, in its benchmark."""
    if min(SPARE_CORES, len(calls)) < 3:
        return
    # Unless this is set, torch.compile moves Triton's cache in mid-run.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(os.environ.get("TRITON_HOME", Path.home()), ".triton", "cache")))
    variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with ThreadPoolExecutor(SPARE_CORES) as pool:
        for case, rival in calls:
            pool.submit(_in_a_fresh_process, device, case, rival, variables)
    torch._inductor.config.compile_threads = 1  # Else idle compiler processes would start up during the timings.


def _measure(device_name: str, case: str, rival: str) -> float:
    device = torch.device(device_name)
    return meter_for(device).elapsed(cases_for(device)[case].rivals(device)[rival].prepare())


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
