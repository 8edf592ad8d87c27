"""Compilers and torch.func can cross the recurrences."""

from dataclasses import replace

import pytest
import torch

from optimum.attune import BackendError, ops
from tests.ops.recurrences.cases import Case, each_operation, on_every_target, on_quick_targets
from tests.ops.recurrences.oracle import assert_accurate, assert_conforms, evaluate, on_backend, parts_of
from tests.ops.targets import on_targets

TINY = {"batch": 1, "length": 5, "channels": 3, "heads": 1, "key_dim": 2, "value_dim": 3, "slots": 2}
# `portable` goes through the same operations, and has no shapes of its own to trace.
on_kernels = on_targets(lambda target: target.backend == "cpu" or target == ("triton", "cuda"))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(target, call, **options):
    getattr(target, call.operation)(**call.arguments)  # A refusal skips the test here, outside the compiler.
    function = getattr(ops, call.operation)
    return torch.compile(lambda **arguments: function(**arguments, backend=target.backend), fullgraph=True, **options)


@on_kernels
@each_operation
@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
def test_one_graph_serves_every_length(target, operation, packed):
    cases = [Case(operation, batch=3, length=19), Case(operation, batch=5, length=150)]
    if packed:
        padding = ("holes",) if operation == "wkv4" else ()
        cases = [
            Case(operation, packed=lengths, padding=padding) for lengths in ((20, 0, 9, 1, 1), (3, 70, 5, 1, 60, 0, 2))
        ]
    first, second = (case.build(target.device, torch.float32) for case in cases)
    function = compiled(target, first, backend="aot_eager", dynamic=True)
    assert_conforms(function, first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_conforms(function, second)


@on_quick_targets
@each_operation
def test_a_compiled_step(target, operation):
    call = Case(operation, length=1, loss=()).build(target.device, torch.float32)
    assert_conforms(compiled(target, call, backend="aot_eager"), call)


@on_kernels
@each_operation
def test_inductor_accepts_the_strides(target, operation):
    """Inductor asserts that each result has the strides that the fake kernel promised."""
    call = Case(operation, layout="heads first").build(target.device, torch.float32)
    with torch.compiler.config.patch(force_disable_caches=True):  # Their keys leave out the fake kernel's code.
        assert_accurate(evaluate(compiled(target, call), call), call)


@on_quick_targets
@each_operation
@pytest.mark.parametrize("packed", [False, True], ids=["bare", "packed with states"])
def test_opcheck(target, operation, packed):
    case = Case(operation, batch=1, length=18, state=False, final=False, layout="heads first")
    case = replace(case, packed=(7, 0, 11), state=True, final=True) if packed else case
    _, arguments, seeds, _ = case.build(target.device, torch.float32)
    getattr(target, operation)(**arguments)
    inputs = [x for name, x in arguments.items() if len(name) == 1]
    state = list(parts_of(arguments.get("initial_state")))
    fields = (operation, inputs, state, None, arguments.get("cu_seqlens"), 0.5, case.final, True, "")
    forward, backward = torch.ops.attune.recurrence_forward.default, torch.ops.attune.recurrence_backward.default
    d_out, *d_final = seeds.values()
    kept = forward(target.backend, *fields)[len(seeds) :]
    utilities = ("test_schema", "test_faketensor")
    torch.library.opcheck(backward, (target.backend, kept, d_out, d_final, *fields), test_utils=utilities)
    for x in inputs + state:
        x.requires_grad_()
    # Its comparison of compiled with eager would take in the parts of `kept` that no kernel writes or reads.
    torch.library.opcheck(forward, (target.backend, *fields), test_utils=(*utilities, "test_autograd_registration"))


def of_the_keys(operation, device, backend=None, dtype=torch.float64):
    arguments = Case(operation, **TINY, final=False).build(device, dtype).arguments
    return lambda k: on_backend(operation, backend)(**arguments | {"k": k})[0], arguments["k"]


@each_operation
def test_forward_mode_matches_finite_differences(operation, device):
    function, k = of_the_keys(operation, device)
    direction = torch.randn_like(k)
    expected = (function(k + 1e-6 * direction) - function(k - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(torch.func.jvp(function, (k,), (direction,))[1], expected)


@each_operation
def test_per_sample_gradients_match_autograd(operation, device):
    function, k = of_the_keys(operation, device)
    samples = torch.stack([k, -k]).requires_grad_()
    found = torch.vmap(torch.func.grad(lambda k: function(k).square().sum()))(samples.detach())
    (expected,) = torch.autograd.grad(sum(function(k).square().sum() for k in samples), samples)
    torch.testing.assert_close(found, expected)


@on_every_target
@each_operation
def test_a_kernel_asked_for_by_name_refuses_a_transform(target, operation):
    function, k = of_the_keys(operation, target.device, target.backend, torch.float32)
    with pytest.raises(BackendError, match="forward-mode"):
        torch.func.jvp(function, (k,), (k,))


@each_operation
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_second_derivative_is_refused_and_never_wrong(operation, backend):
    function, k = of_the_keys(operation, "cpu", backend)
    (d_k,) = torch.autograd.grad(function(k.requires_grad_()).square().sum(), k, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        d_k.sum().backward()


@each_operation
def test_the_reference_has_a_second_derivative(operation):
    function, k = of_the_keys(operation, "cpu", "reference")
    assert torch.autograd.gradgradcheck(function, k.requires_grad_(), fast_mode=True)
