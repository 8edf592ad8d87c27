"""Each example under torchrun, with half of the batch in each of two processes, which talk over gloo."""

import pytest
import torch

from .cases import CASES, assert_resumes, assert_same_gradients, assert_stock_loads, can_run, each, resuming
from .running import BATCH, STEPS

RESUMED = ["reward", "rwkv4", "trl-reward", "trl-sft-packed", "trl-dpo", "fsdp2", "fsdp2-apertus"]
CONSTANTS = ["reward-gemma", "reward-bert"]  # Autograd saves theirs only when the embeddings train, so without LoRA.
NAMES = [*RESUMED, *CONSTANTS, "trl-sft", "fsdp2-untied", "fsdp2-dpo"]
BROADCAST_COUNTS_AS_A_WRITE = torch.__version__ < "2.12"


@pytest.fixture(scope="module")
def all_ranks(once, torchrun, arguments, alone, device):
    def launch(folder):
        jobs = {}

        def add(title, name, *flags, **options):
            is_sharded = name.startswith("fsdp2")
            if can_run(name) and not (is_sharded and device.type == "cuda"):
                flags += ("--ddp_backend", "gloo") * name.startswith("trl")  # They may share one GPU.
                flags += ("--fsdp", "full_shard", "--fsdp_config", '{"version": 2}') * (name == "fsdp2-dpo")
                given = [*arguments(name, folder / title), *flags]
                jobs[title] = {"arguments": given, "batch": BATCH // 2, "fsdp_on_cpus": is_sharded, **options}

        alone("rwkv4")  # compiles the kernels that both processes then find on disk
        for name in NAMES:
            add(name, name)
        for name in RESUMED:
            add(f"{name}-resumed", name, *resuming(folder / name))
        for name in CONSTANTS * BROADCAST_COUNTS_AS_A_WRITE:
            add(f"{name}-stock", name, stock=True)
        return torchrun(2, jobs, folder)

    return once("two-processes", launch)


@pytest.fixture
def ranks(request, name, device):
    if name.startswith("fsdp2") and device.type == "cuda":
        pytest.skip("FSDP2 needs a GPU for each process: see test_one_gpu.py")
    return request.getfixturevalue("all_ranks")


@each(NAMES)
def test_both_get_the_gradients_of_one_process(ranks, alone, name):
    for rank in ranks:
        assert_same_gradients(rank[name], alone(name))


@each(NAMES)
def test_both_go_through_the_patch_and_the_wrapper(ranks, name):
    wrapper = "fsdp2" if name.startswith("fsdp2") else "ddp"
    for rank in ranks:
        assert set(CASES[name].parts.split()) <= set(rank[name]["calls"])
        assert rank[name]["calls"][wrapper] == STEPS * (2 if CASES[name].script == "reward_ddp" else 1)


@each(RESUMED)
def test_a_resumed_run_equals_the_whole_one(ranks, name, device):
    for rank in ranks:
        assert_resumes(rank[f"{name}-resumed"], rank[name], device)


@each(NAMES)
def test_what_they_save_loads_in_stock_transformers(ranks, alone, saved, name):
    assert_stock_loads(name, ranks[0][name], alone(name, stock=True), saved(CASES[name].model_type))


@pytest.mark.skipif(not BROADCAST_COUNTS_AS_A_WRITE, reason="this torch hides the broadcast from autograd")
@each(CONSTANTS)
def test_the_pair_loss_fails_on_stock(ranks, name):
    for rank in ranks:
        assert "modified by an inplace operation" in rank[f"{name}-stock"]["error"]
