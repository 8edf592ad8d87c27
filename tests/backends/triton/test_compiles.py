"""The kernels compile for each supported card and fit its shared memory.

A sample runs with the other tests. `make compile` takes every tile table row and every option.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.triton.descriptors import broken_descriptors

pytest.importorskip("triton")

COMPILES_ALL = bool(os.environ.get("ATTUNE_COMPILE_ALL"))
only_with_all = pytest.mark.skipif(not COMPILES_ALL, reason="`make compile` runs it")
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


WIDE = {"key_dim": 256, "value_dim": 128, "slots": 80, "float32_gates": True, "group": 1}
RECURRENCES = {
    80: [{"operation": "wkv4", "length": 200, "packed": (3, 197), "padding": ("holes",)}],
    89: [
        {"operation": "gsa", **WIDE, "slots": 64, "key_dim": 128},
        {"operation": "wkv6", **WIDE},
        {"operation": "wkv6", **WIDE, "dtype": "float16"},
        {"operation": "gsa", "key_dim": 128, "dtype": "float16"},
        {"operation": "gsa", "dtype": "float32", "key_dim": 64},
        {"operation": "gated_delta_rule", "key_dim": 128, "value_dim": 128},
        {"operation": "gated_delta_rule", "key_dim": 256, "dtype": "float32"},
        {"operation": "gated_delta_rule", "packed": (3, 70), "dtype": "float16"},
    ],
    # Small heads, with which ptxas miscompiles tiles that are as narrow.
    90: [{"operation": "wkv6", "packed": (3, 70)}, {"operation": "gsa", "slots": 16}],
    100: [
        {"operation": "wkv6", "key_dim": 64, "float32_gates": True},
        {"operation": "gated_delta_rule", "length": 1, "loss": ()},
        *({"operation": operation, "length": 1, "loss": ()} for operation in ("wkv4", "wkv6", "gsa")),
    ],
}


def _batches():
    if not COMPILES_ALL:
        # The largest tiles on the card with the least memory, and Hopper's usual case.
        sample = {89: SIZES[2:3], 90: HOPPER_ROWS[2:3]}
        yield from (pytest.param(*it, id=f"sm_{it[0]}") for it in sample.items())
        return
    for turn, capability in enumerate(SHARED_MEMORY_KIB):
        for dtype in sorted({size["dtype"] for size in SIZES}):
            yield pytest.param(capability, [it for it in SIZES if it["dtype"] == dtype], id=f"sm_{capability}-{dtype}")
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
        _assert_sound(capability, case, kernels)


@pytest.mark.parametrize("capability", RECURRENCES if COMPILES_ALL else [80])
def test_recurrences_compile_and_fit(capability):
    everything = [case for cases in RECURRENCES.values() for case in cases]
    cases = everything if COMPILES_ALL else RECURRENCES[capability]
    for case, kernels in zip(cases, _in_a_compiling_process(capability, cases), strict=True):
        assert kernels
        _assert_sound(capability, case, kernels)


@only_with_all
@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_decoding_kernels_compile_and_fit(capability):
    cases = [{"rows": 1}, {"rows": 4, "hidden": 4096, "dim": 256}, {"rows": 4, "dim": 256, "dtype": "float32"}]
    for case, kernels in zip(cases, _in_a_compiling_process(capability, cases), strict=True):
        assert len(kernels) == 6
        _assert_sound(capability, case, kernels)


def test_layer_kernels_compile_once_for_all_lengths():
    llama = {"width": 2048, "heads": (32, 8), "dim": 64, "turned": 64, "activation": "silu"}
    other = {"width": 96, "heads": (3, 1), "dim": 128, "turned": 96, "activation": "gelu_tanh", "joined": True}
    cases = [other, *({**llama, "tokens": tokens} for tokens in (1, 16, 1001))]
    compiled = _in_a_compiling_process(90, cases)
    for case, kernels in zip(cases, compiled, strict=True):
        _assert_sound(90, case, kernels)
    first, *others = ([kernel["hash"] for kernel in kernels] for kernels in compiled[1:])
    assert len(first) == 6
    assert others == [first, first]


@only_with_all
def test_the_experts_kernels_fit_the_smallest_card_and_compile_once():
    cases = [{"experts": 128, "width": 2048, "inner": 768, "tokens": tokens} for tokens in (1, 1001)]
    first, second = _in_a_compiling_process(89, cases)
    _assert_sound(89, cases[0], first)
    assert [kernel["hash"] for kernel in first] == [kernel["hash"] for kernel in second]


@only_with_all
def test_the_delta_layers_kernels_fit_the_smallest_card_and_compile_once():
    cases = [{"value_heads": 4, "key_dim": 96, "value_dim": 192, "tokens": tokens} for tokens in (1, 1001)]
    first, second = _in_a_compiling_process(89, cases)
    _assert_sound(89, cases[0], first)
    assert len(first) == 5
    assert [kernel["hash"] for kernel in first] == [kernel["hash"] for kernel in second]


def _assert_sound(capability, case, kernels):
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_KIB[capability] * 1024, (case, kernel)
        assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, (case, kernel)
        assert not kernel["broken"], (case, kernel)


@pytest.mark.parametrize(("before", "faults"), [("USHF.R.U32.HI UR4, URZ, 0x1, UR4", 1), ("UMOV UR4, URZ", 0)])
def test_a_broken_descriptor_is_found(before, faults):
    """The first is what ptxas 12.8 made of wkv6's backward pass with tiles 32 wide, which then gave wrong gradients."""
    code = f"  /*0100*/  {before} ;\n  /*3420*/  UIADD3.X UR31, UR4, -0x7fffffe0, URZ, UP0, !UPT ;"
    assert len(broken_descriptors(code)) == faults


@pytest.mark.parametrize("operation", ["wkv4", "wkv6", "gated_delta_rule"] if COMPILES_ALL else ["wkv4"])
def test_no_length_or_scale_makes_a_new_recurrence_kernel(operation):
    sizes = [{"batch": 2, "length": 256}, {"batch": 1, "length": 1025}, {"batch": 16, "length": 65}]
    cases = [
        {"operation": operation, "scale": scale, **size} for size, scale in zip(sizes, (0.5, 1.0, 0.1), strict=True)
    ]
    first, *others = ({kernel["hash"] for kernel in kernels} for kernels in _in_a_compiling_process(90, cases))
    assert len(first) == {"wkv4": 7, "wkv6": 6, "gated_delta_rule": 4}[operation]
    assert others == [first, first]


@only_with_all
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
