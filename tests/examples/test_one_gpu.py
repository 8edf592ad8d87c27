"""Trainer with FSDP2 as accelerate sets it up on a GPU, over NCCL. With one process, each shard is a whole weight."""

import pytest

from tests.patches.tiny import relative_error

from .cases import CASES, assert_resumes, assert_same_gradients, assert_stock_loads, each, resuming
from .running import STEPS

pytestmark = pytest.mark.gpu
NAMES = [name for name in CASES if CASES[name].script == "trainer_fsdp2"]


@pytest.fixture(scope="module")
def sharded(once, torchrun, arguments, device):
    def launch(folder):
        jobs = {}

        def add(title, name, *flags, **options):
            given = [*arguments(name, folder / title), *flags]
            jobs[title] = {"arguments": given, "fsdp_on_cpus": device.type == "cpu", **options}

        for name in NAMES:
            add(name, name)
            add(f"{name}-resumed", name, *resuming(folder / name))
        for title, is_stock in (("bf16", False), ("bf16-stock", True)):
            add(title, "fsdp2", "--bf16", "true", stock=is_stock)
        return torchrun(1, jobs, folder)[0]

    return once("one-gpu", launch)


@each(NAMES)
def test_it_follows_the_stock_model_that_is_not_sharded(sharded, alone, saved, name):
    assert_same_gradients(sharded[name], alone(name, stock=True))
    assert_stock_loads(name, sharded[name], alone(name, stock=True), saved(CASES[name].model_type))


@each(NAMES)
def test_it_goes_through_the_patch_and_fsdp2(sharded, name):
    assert set(CASES[name].parts.split()) <= set(sharded[name]["calls"])
    assert sharded[name]["calls"]["fsdp2"] == STEPS


def test_the_layers_are_fused(sharded):
    assert "fuse_layers" in sharded["fsdp2"]["calls"]


@each(NAMES)
def test_a_resumed_run_equals_the_whole_one(sharded, name, device):
    assert_resumes(sharded[f"{name}-resumed"], sharded[name], device)


def test_in_bfloat16_the_error_is_at_most_twice_stocks(sharded, alone):
    exact = alone("fsdp2", stock=True)["gradients"][0]
    ours, theirs = (relative_error(sharded[title]["gradients"][0], exact) for title in ("bf16", "bf16-stock"))
    assert "fuse_loss" in sharded["bf16"]["calls"]
    assert 1e-4 < ours <= 2 * theirs
