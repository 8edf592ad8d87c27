"""Real DDP and FSDP2: two CPU processes over gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from optimum import attune

from .models import Net, llama, origin

EXPECTED = {"forward": ("gate", "exp"), "backward": ("root", "SqrtBackward0"), "pair": ("model.embed_tokens", "div")}


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.diagnostics.watch.worker", str(folder)]
    subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, timeout=400, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", ["ddp forward", "ddp backward", "fsdp forward", "fsdp backward", "fsdp pair"])
def test_a_fault_on_one_rank_stops_both_and_replays_in_one_process(results, case):
    result, expected = results[0][case], EXPECTED[case.split()[1]]
    assert results[1][case] == result
    assert (result["step"], result["intact"], tuple(result["origin"])) == (2, True, expected)
    assert "[rank 1] non-finite" in result["message"]

    sound, faulty, weights = sorted(Path(result["path"]).parent.iterdir())
    assert [path.stem.rsplit("-")[-1] for path in (sound, faulty, weights)] == ["rank0", "rank1", "weights"]
    model = llama() if "pair" in case else Net(dropout=0.2)
    assert str(faulty) == result["path"]
    assert origin(attune.replay(model, faulty)) == expected
    assert attune.replay(model, sound) is None


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_ranks_pass_routine_overflow_and_stop_at_a_fault(results, way):
    step, found, scale = results[0][f"{way} scaler"]
    assert results[1][f"{way} scaler"] == [step, found, scale]
    assert (step, found) == (10, ["gate", "exp"])
    assert scale < 2**20


def test_a_bad_value_in_one_shard_stops_both(results):
    assert results[0]["shard"] == results[1]["shard"]
    assert "[rank 1] Not finite in 1 of the gradients: first.bias" in results[0]["shard"]["message"]


def test_a_folder_that_one_rank_cannot_write_is_refused_on_both(results):
    assert all(result["folder"].startswith("[rank 1] the NaN watch cannot write to") for result in results)
