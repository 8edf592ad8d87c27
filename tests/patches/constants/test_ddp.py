"""Real DistributedDataParallel: two CPU processes over gloo on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest
import torch

from .models import NAMES

BROADCAST_COUNTS_AS_A_WRITE = torch.__version__ < "2.12"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ddp")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.patches.constants.ddp_worker"]
    workers = [
        subprocess.Popen([*command, str(rank), str(folder)], cwd=pytestconfig.rootpath, env=environment)
        for rank in range(2)
    ]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("how", ["repaired", "patched"])
def test_pair_loss_has_the_gradients_of_a_manual_all_reduce(ranks, name, how):
    assert [rank[name][how] for rank in ranks] == [0.0, 0.0]


@pytest.mark.skipif(not BROADCAST_COUNTS_AS_A_WRITE, reason="this torch hides the broadcast from autograd")
@pytest.mark.parametrize("name", NAMES)
def test_pair_loss_fails_on_stock(ranks, name):
    assert all("modified by an inplace operation" in str(rank[name]["stock"]) for rank in ranks)


def test_constants_that_differ_at_start_up_take_the_value_of_rank_zero(ranks):
    assert [rank["start_up"] for rank in ranks] == [[True, True, True, 2.0]] * 2


def test_batch_norm_statistics_keep_syncing(ranks):
    assert [rank["batch_norm"] for rank in ranks] == [[False, True]] * 2


def test_a_constant_written_during_training_warns_and_syncs_again(ranks):
    assert [rank["written_from_outside"] for rank in ranks] == [[True, True, True, False]] * 2


def test_pair_loss_works_with_ddp_inside_torch_compile(ranks):
    assert all(rank["compiled"] for rank in ranks)
