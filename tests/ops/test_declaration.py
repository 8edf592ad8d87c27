"""A new recurrence needs its declaration and a backend's kernels, and nothing between them."""

import types

import pytest
import torch

from optimum.attune import Backend
from optimum.attune.backends import registry
from optimum.attune.backends.base import OPERATIONS, RecurrentOperation, StatePart
from optimum.attune.backends.kernels.recurrence import recurrence_method
from optimum.attune.backends.reference import ReferenceBackend
from optimum.attune.ops._recurrence_call import run
from optimum.attune.ops._recurrence_loop import over_tokens, zero_state


def reference(x, y, *, scale, negate, initial_state, output_final_state, cu_seqlens):
    """A running sum of products."""

    def step(state, x, y):
        total = state[0] + (-scale if negate else scale) * x * y
        return total, (total,)

    state = zero_state(x, cu_seqlens, x.shape[2]) if initial_state is None else initial_state
    out, (final,) = over_tokens(step, (state,), (x, y), x, cu_seqlens)
    return out, final if output_final_state else None


def factor_of(call):
    return -call.scale if call.options["negate"] else call.scale


def forward(call):
    x, y = call.inputs
    out = call.empty_out().copy_((factor_of(call) * x * y).cumsum(1) + call.state[0][:, None])
    return out, (call.empty_state()[0].copy_(out[:, -1]),), ()


def backward(call, kept, d_out, d_final):
    x, y = call.inputs
    d_sums = d_out.flip(1).cumsum(1).flip(1) + d_final[0][:, None]
    return factor_of(call) * d_sums * y, factor_of(call) * d_sums * x, d_sums[:, 0].contiguous()


@pytest.fixture
def running_sum(monkeypatch):
    kernels = types.SimpleNamespace(empty_kept=lambda call: (), forward=forward, backward=backward)

    class Summing(Backend):
        name = "summing"
        running_sum = recurrence_method(name, "running_sum", kernels)

    monkeypatch.setitem(registry.all_backends(), Summing.name, Summing())
    state = (StatePart("initial_state", ("N", "C")),)
    operation = registry.declare(
        RecurrentOperation(
            "running_sum", reference, ("scale", "negate"), state, lambda x, y: (x.shape[2:],), lambda x, y: x.shape
        )
    )

    def public(x, y, state, negate, backend=None):
        return run(operation, (x, y), (1, 1), state, True, None, backend, {"scale": 0.5, "negate": negate})

    yield public
    del OPERATIONS["running_sum"], ReferenceBackend.running_sum


@pytest.mark.parametrize("negate", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_new_recurrence_matches_its_reference(running_sum, negate, compiles):
    torch.compiler.reset()
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 3), (2, 5, 3), (2, 3))]

    def results(function, backend):
        out, state = function(*inputs, negate, backend)
        return out, state, *torch.autograd.grad(out.sin().sum() + state.cos().sum(), inputs)

    function = torch.compile(running_sum, backend="aot_eager", fullgraph=True) if compiles else running_sum
    torch.testing.assert_close(results(function, None), results(running_sum, "reference"))


def test_its_state_is_checked_by_the_declaration(running_sum):
    x = torch.ones(2, 5, 3)
    with pytest.raises(ValueError, match=r"initial_state must have shape \[N=2, C=3\], got \[2, 4\]"):
        running_sum(x, x, torch.ones(2, 4), False)
