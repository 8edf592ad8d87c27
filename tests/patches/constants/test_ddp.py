"""Real DistributedDataParallel: two CPU processes over gloo on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest

from .models import LOOPBACK, NAMES


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("ddp")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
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


@pytest.mark.parametrize("name", NAMES)
def test_pair_loss_fails_on_stock(ranks, name):
    assert all("modified by an inplace operation" in str(rank[name]["stock"]) for rank in ranks)


def test_constants_that_differ_at_start_up_take_the_value_of_rank_zero(ranks):
    assert [rank["start_up"] for rank in ranks] == [[True, True, True, 2.0]] * 2


def test_batch_norm_statistics_keep_syncing(ranks):
    assert [rank["batch_norm"] for rank in ranks] == [[False, True]] * 2


def test_a_buffer_that_one_rank_writes_syncs_as_on_stock(ranks):
    assert [rank["written_by_one_rank"] for rank in ranks] == [[True] * 8] * 2


def test_a_scalar_that_one_rank_writes_is_used_by_both(ranks):
    assert all(rank["scalar_written_by_one_rank"] for rank in ranks)


def test_other_wrappers_may_come_before_or_after_the_patch(ranks):
    assert all(rank["wrapped_in_any_order"] < 1e-6 for rank in ranks)


def test_a_rank_may_run_out_of_inputs(ranks):
    assert all(rank["uneven_inputs"] for rank in ranks)


def test_pair_loss_works_with_ddp_inside_torch_compile(ranks):
    assert all(rank["compiled"] for rank in ranks)
