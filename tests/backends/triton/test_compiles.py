"""Every tile table row and every option compiles for each supported card and fits its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
TENSOR_MEMORY_COLUMNS = 512

MASKS = {"causal": True, "window": 7, "key_mask": True}
EVERYTHING = {**MASKS, "softcap": 5.0, "sinks": True, "bias": "full", "dropout": 0.1}
# The most that each row of the table can be asked to hold.
SIZES = [{"dtype": dtype, "head_dim": dim, **EVERYTHING} for dtype in ("bfloat16", "float32") for dim in (64, 128, 256)]
HOPPER_ROWS = [
    {"dtype": "bfloat16", "head_dim": dim, "decode": False, **options}
    for dim in (64, 128, 256)
    for options in ({"causal": True}, {**MASKS, "packed": True})
]
# An option alone takes branches that it does not take among the others. The cards take turns.
ALONE = [
    {},
    {"causal": True},
    {"window": 7},
    {"key_mask": True},
    {"packed": True},
    {"softcap": 5.0},
    {"sinks": True},
    {"dropout": 0.1},
    {"bias": "full", "bias_dtype": "float16"},
    {"bias": "per_key"},
    {"bias": "per_query"},
    {"bias": "per_head", "bias_dtype": "float64"},
    {**EVERYTHING, "packed": True, "group": 1},
    {"head_dim": 5, "value_dim": 60, "group": 3},
    {"head_dim": 96, "value_dim": 72, "dtype": "bfloat16"},
    {"dtype": "float32", "tf32": True},
]


def _batches():
    """CI compiles every size for sm_89, whose limit is the lowest; ATTUNE_COMPILE_ALL=1 does so for every card."""
    some_sizes = {80: [], 89: SIZES, 90: SIZES[:4], 100: SIZES[1:4:2]}
    for turn, capability in enumerate(SHARED_MEMORY_KIB):
        sizes = SIZES if os.environ.get("ATTUNE_COMPILE_ALL") else some_sizes[capability]
        for dtype in sorted({size["dtype"] for size in sizes}):
            yield pytest.param(capability, [it for it in sizes if it["dtype"] == dtype], id=f"sm_{capability}-{dtype}")
        yield pytest.param(capability, ALONE[turn :: len(SHARED_MEMORY_KIB)], id=f"sm_{capability}-options")
    yield pytest.param(90, HOPPER_ROWS, id="sm_90-tuned")


def _in_a_compiling_process(*arguments):
    """Kernels defined for the interpreter cannot be compiled, so this runs apart."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.backends.triton.ahead_of_time", *map(json.dumps, arguments)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize(("capability", "cases"), list(_batches()))
def test_kernels_compile_and_fit(capability, cases):
    compiled = _in_a_compiling_process(capability, cases)
    for case, kernels in zip(cases, compiled, strict=True):
        assert {"query_block_kernel", "key_block_kernel"} <= {kernel["name"] for kernel in kernels}
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY_KIB[capability] * 1024, (case, kernel)
            assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, (case, kernel)


def test_no_length_or_scalar_makes_a_new_kernel():
    """The launcher reuses a compiled kernel without asking Triton, which is only right if Triton would agree."""
    options = {**EVERYTHING, "head_dim": 24, "group": 1}
    cases = [
        {**options, "batch": 2, "tokens": 64, "scale": 0.5},
        {**options, "batch": 1, "tokens": 33, "scale": 1.0, "window": 2, "softcap": 1.0, "dropout": 0.5},
        {**options, "batch": 16, "tokens": 17, "scale": 0.1, "window": 17},
    ]
    first, *others = ([kernel["hash"] for kernel in kernels] for kernels in _in_a_compiling_process(90, cases))
    assert len(first) == 5
    assert others == [first, first]
