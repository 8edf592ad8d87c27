"""Seeded random calls, for the combinations that no table lists."""

import math
import random

import pytest
import torch

from tests.ops.attention_cases import EVERYTHING, LAYOUTS, PADDINGS, SINKS, Case
from tests.ops.attention_oracle import assert_conforms
from tests.ops.targets import on_targets


def random_case(seed):
    draw = random.Random(seed)

    def sometimes(value, otherwise=None, chance=0.25):
        return value if draw.random() < chance else otherwise

    def length():
        return draw.choice([1, draw.randint(2, 16), draw.randint(17, 50), draw.randint(17, 90)])

    packed = sometimes((*(sometimes(0, length() // 2) for _ in range(draw.randint(0, 4))), length()), ())
    batch, kv_heads = 1 if packed else draw.randint(1, 3), draw.randint(1, 2)
    bias = sometimes("".join(draw.choice([axis, axis, "1"]) for axis in "bhqk"))
    return Case(
        batch=batch,
        q_len=length(),
        k_len=None if packed else sometimes(length(), chance=0.5),
        heads=kv_heads * draw.randint(1, 3),
        kv_heads=kv_heads,
        head_dim=draw.choice([5, 16, 32]),
        value_dim=sometimes(draw.choice([3, 16]), chance=0.15),
        causal=draw.random() < 0.6,
        scale=sometimes(draw.uniform(-0.3, 0.6)),
        window=sometimes(draw.randint(1, 40), chance=0.35),
        softcap=sometimes(draw.uniform(0.5, 5.0), chance=0.1),
        padding=sometimes(tuple(draw.choices(list(PADDINGS), k=batch)), (), chance=0.6),
        packed=packed,
        sinks=sometimes(SINKS, (), chance=0.1),
        bias=bias,
        bias_hides_with=sometimes(draw.choice([-math.inf, "lowest"]), chance=0.5) if bias else None,
        bias_hides_rows=draw.random() < 0.5,
        layout=sometimes(draw.choice(list(LAYOUTS)), "contiguous", chance=0.5),
        backward=draw.random() < 0.8,
    )


def assert_random_cases_conform(target, seeds, dtype=torch.float32):
    for seed in seeds:
        case = random_case(seed)
        try:
            assert_conforms(target.attention, *case.build(target.device, dtype, seed))
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"seed {seed}: {case}") from error


@on_targets(lambda target: target.backend in ("cpu", "portable") or target.interpreted)
def test_random_calls_match_the_reference(target):
    assert_random_cases_conform(target, range(12 if target.interpreted else 150))


@on_targets(lambda target: target == ("triton", "cuda"))
@pytest.mark.parametrize("features", [{}, {"causal": True}, EVERYTHING], ids=["dense", "causal", "everything"])
def test_random_lengths_match_the_reference(target, features):
    """The features stay fixed, because each new set of them is a compilation."""
    draw = random.Random(0)
    for seed in range(20):
        shape = {"q_len": draw.randint(17, 400), "k_len": draw.randint(2, 400)}
        shape["padding"] = tuple(draw.choices(list(PADDINGS), k=2))
        if "window" in features:
            shape["window"] = draw.randint(2, max(shape["q_len"], shape["k_len"]) - 1)
        assert_conforms(target.attention, *Case(**features | shape).build(target.device, torch.float32, seed))
