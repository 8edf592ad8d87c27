"""How long the commands take, here and at another revision: `python -m perf.experiment.commands BASE`.

Each time is that of a whole process, with Python's byte code and the model already on disk. The sides take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from io import BytesIO
from pathlib import Path

import torch

from .. import store

H200 = store.RESULTS / "nvidia-h200_torch-2.11.0_transformers-5.17.0_triton-3.6.0"
COMMANDS = {
    "compare": (7, ["compare", H200 / "2f195142c1ea.json", H200 / "4ca6b9095e30.json"]),
    "dashboard": (7, ["dashboard", store.RESULTS, "-o", "build/dashboard.html"]),
    "check openai/whisper-tiny": (3, ["check", "openai/whisper-tiny", "--device", "cpu"]),
}


def _seconds(root: Path, arguments: list[str | Path]) -> float:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "attune", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(root), "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        raise RuntimeError(f"{arguments[0]} failed in {root}:\n{done.stderr[-2000:]}")
    return round(time.perf_counter() - start, 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.experiment.commands", description=__doc__)
    parser.add_argument("base", metavar="BASE", help="a git revision")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    parser.epilog = (
        "Use an environment without optimum-attune installed: optimum-cli would find two copies of its hook."
    )
    args = parser.parse_args()
    commits = {
        side: store.describe_commit(store.REPOSITORY, it)["commit"]
        for side, it in (("base", args.base), ("head", "HEAD"))
    }
    seconds: dict[str, dict[str, list[float]]] = {name: {"base": [], "head": []} for name in COMMANDS}
    with tempfile.TemporaryDirectory() as folder:
        archive = store.git(store.REPOSITORY, "archive", "--format=zip", commits["base"], "optimum")
        zipfile.ZipFile(BytesIO(archive)).extractall(folder)
        roots = {"base": Path(folder), "head": store.REPOSITORY}
        for root in roots.values():
            _seconds(root, ["info"])
        for name, (rounds, arguments) in COMMANDS.items():
            for side, root in [*roots.items()] * rounds:
                seconds[name][side].append(_seconds(root, arguments))
            print(name, {side: statistics.median(times) for side, times in seconds[name].items()}, flush=True)
    header = {"format": "attune-commands-experiment", "version": 1, "time": store.now(), "commits": commits}
    setup = {
        **store.describe_setup(torch.device("cpu"), 1),
        "cores": os.cpu_count(),
        "load": round(os.getloadavg()[1], 1),
    }
    args.output.write_text(json.dumps({**header, **setup, "seconds": seconds}) + "\n")


if __name__ == "__main__":
    main()
