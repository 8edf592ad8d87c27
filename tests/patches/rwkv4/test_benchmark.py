from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from optimum import attune
from perf.cases import rwkv_step
from perf.race import race


def outcome(autocast):
    size = rwkv_step.Size(2, 12, autocast, layers=2, hidden=16, vocabulary=32)
    timing = {"min_rounds": 1, "max_rounds": 1, "sample_seconds": 1e-9, "memory": False}
    case = replace(rwkv_step.CASES[0], rivals=partial(rwkv_step.training_step, size), timing=timing)
    return race(case, torch.device("cpu"))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_rivals_of_the_training_step_agree(autocast):
    assert [row.rival for row in outcome(autocast).benchmarks] == ["stock", "patched"]


def test_a_wrong_decay_is_caught():
    wkv4 = attune.ops.wkv4
    with mock.patch.object(attune.ops, "wkv4", lambda k, v, w, u, **options: wkv4(k, v, 2 * w, u, **options)):
        assert list(outcome(autocast=True).failed) == ["patched"]
