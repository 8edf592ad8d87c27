"""Every address that a kernel touches lies inside one of its arguments. Triton's interpreter shows them all."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from optimum.attune.backends.kernels.attention import AttentionProblem  # noqa: E402
from optimum.attune.backends.triton import launching  # noqa: E402
from optimum.attune.backends.triton.attention import launchers  # noqa: E402
from tests.backends.triton.ahead_of_time import recurrence_call, run_recurrence  # noqa: E402
from tests.ops.recurrences.cases import Case  # noqa: E402

pytestmark = pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="needs Triton's interpreter")


@pytest.fixture
def accesses(monkeypatch):
    """Refuses a stray access before it happens. Holds the number of addresses in each one that it let through."""
    extents, checked = [], []
    launch = launching.Launcher.__call__

    def noting_extents(launcher, *arguments):
        tensors = [it for it in arguments if isinstance(it, torch.Tensor)]
        extents[:] = [(it.data_ptr(), it.data_ptr() + it.nbytes) for it in tensors]
        launch(launcher, *arguments)

    def guard(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def guarded(builder, *arguments):
            pointers, mask = arguments[pointers_at].data, arguments[mask_at].data
            used = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
            assert np.any([(start <= used) & (used < end) for start, end in extents], axis=0).all(), name
            checked.append(used.size)
            return access(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, name, guarded)

    monkeypatch.setattr(launching.Launcher, "__call__", noting_extents)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)
    return checked


def _random_problem(q_len, k_len, share_of_options):
    draw = random.Random(f"{q_len} {k_len} {share_of_options}")

    def sometimes(value):
        return value if draw.random() < share_of_options else None

    packed = q_len == k_len
    # As no host check would let through: a replayed CUDA graph may hold anything.
    bounds = torch.tensor([draw.choice([-7, 0, 5, 64, k_len, k_len + 9, 2**31 - 1]) for _ in range(4)])
    bias_shape = [draw.choice([1, size]) for size in (1, 2, q_len, k_len)]
    dropout = sometimes(0.2)
    return AttentionProblem(
        q=torch.randn(1, q_len, 2, 12),
        k=torch.randn(1, k_len, 1, 12),
        v=torch.randn(1, k_len, 1, 20),
        sinks=sometimes(torch.randn(2)),
        bias=sometimes(torch.randn(bias_shape)),
        key_mask=sometimes(torch.rand(1, k_len) < draw.choice([0.0, 0.5, 1.0])),
        cu_seqlens=bounds if packed else None,
        seed=dropout and torch.tensor([1]),
        causal=bool(sometimes(True)),
        scale=0.3,
        window=sometimes(draw.choice([1, 40, 2060])),
        softcap=None,
        dropout=dropout or 0.0,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Malformed boundaries leave some results unwritten.
@pytest.mark.parametrize("share_of_options", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("q_len", "k_len"), [(200, 5), (3, 2100), (1, 1), (70, 130), (97, 97)])
def test_no_access_leaves_the_tensors(accesses, q_len, k_len, share_of_options):
    problem = _random_problem(q_len, k_len, share_of_options)
    out, lse = launchers.forward(problem)
    if problem.k.shape[1] < 1000:
        launchers.backward(problem, out, lse, out, needs_d_bias=problem.bias is not None)
    assert accesses


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("operation", ["wkv4", "wkv6", "gsa", "gated_delta_rule"])
@pytest.mark.parametrize("bounds", [None, [-7, 66, 5, 2**31 - 1], "step"], ids=["batch", "malformed", "step"])
def test_no_access_of_a_recurrence_leaves_the_tensors(accesses, operation, bounds):
    case = Case(operation, batch=1, length=66, channels=5, heads=1, group=1, key_dim=5, value_dim=3, slots=7)
    if bounds == "step":
        call = recurrence_call(replace(case, length=1, loss=()))
    elif bounds:
        call = recurrence_call(replace(case, packed=(0, 0, 66)))._replace(cu_seqlens=torch.tensor(bounds))
    else:
        call = recurrence_call(replace(case, padding=("holes",) * (operation == "wkv4")))
    run_recurrence(call)
    assert accesses
