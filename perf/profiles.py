"""Where a rival's time and memory go on a GPU: `python -m perf.profiles CASE RIVAL` adds them to profiles.json."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from optimum.attune.benchmarking.meters import meter_for

from .cases import cases_for
from .cases.base import Call

CALLS, LISTED = 6, 24
FILE = Path(__file__).with_suffix(".json")


def kernel_times(call: Call, steps: int = 1) -> dict[str, Any]:
    """Means for one step. The profiler slows the host, so the wall time is taken before it starts."""
    meter = meter_for("cuda")
    seconds = meter.elapsed(call, CALLS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        meter.elapsed(call, CALLS)
    events = [it for it in profiler.key_averages() if it.device_type == DeviceType.CUDA]
    rows = [(it.key[:100], it.count / CALLS / steps, it.device_time_total / 1e3 / CALLS / steps) for it in events]
    rows.sort(key=lambda row: -row[2])
    return {
        "hardware": meter.hardware(),
        "wall_ms": round(1e3 * seconds / steps, 3),
        "kernel_ms": round(sum(ms for _, _, ms in rows), 3),
        "launches": round(sum(count for _, count, _ in rows)),
        "kernels": [{"name": name, "launches": round(n, 1), "ms": round(ms, 3)} for name, n, ms in rows[:LISTED]],
    }


def memory(call: Call, calls: int) -> dict[str, Any]:
    """What the allocator reserves over so many calls, from an empty cache. A graph's pool is private, and stays."""
    meter_for("cuda").release_memory()
    earlier = {it["address"] for it in torch.cuda.memory_snapshot()}
    for _ in range(calls):
        call()
    pools: dict[Any, list[dict[str, float]]] = {}
    for it in torch.cuda.memory_snapshot():
        if it["address"] not in earlier:
            sizes = {"mib": it["total_size"] / 2**20, "in_use_mib": round(it["allocated_size"] / 2**20, 1)}
            pools.setdefault(tuple(it["segment_pool_id"]), []).append(sizes)
    return {"shared_segments": pools.pop((0, 0), []), "private_segments": list(pools.values())}


def add(name: str, times: dict[str, Any], file: Path = FILE) -> None:
    kept = json.loads(file.read_text())["profiles"] if file.exists() else {}
    file.write_text(json.dumps({"version": 1, "profiles": kept | {name: times}}) + "\n")


def main() -> None:
    device = torch.device("cuda")
    cases = cases_for(device)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases, metavar="CASE", help="a case's whole name, as in the results")
    parser.add_argument("rival", metavar="RIVAL")
    args = parser.parse_args()
    case = cases[args.case]
    rivals = case.rivals(device)
    if args.rival not in rivals:
        parser.error(f"the case has no rival {args.rival!r}; it has {', '.join(map(repr, rivals))}")
    call = rivals[args.rival].prepare()
    call()
    reserved = memory(call, 1 + case.timing.get("warm_ups", 0))
    add(f"{case.name}: {args.rival}", kernel_times(call, case.steps) | reserved)


if __name__ == "__main__":
    main()
