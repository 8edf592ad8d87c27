"""Compilers can cross attention: torch.compile, torch.export, and the `torch.library` contract."""

import pytest
import torch

from optimum.attune import ops
from tests.backends.work import problem_of
from tests.ops.attention_cases import EVERYTHING, GROUPED, Case
from tests.ops.attention_oracle import assert_accurate, assert_conforms, evaluate
from tests.ops.targets import on_targets, usual_dtype
from tests.ops.test_attention_dropout import kept_weights, seeded


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(target, example, **options):
    """Dynamo, autograd tracing and functionalisation, with no code generation."""
    target.attention(**example)  # A refusal skips the test here, outside the compiler.

    def attention(**arguments):
        return ops.attention(**arguments, backend=target.backend)

    return torch.compile(attention, backend="aot_eager", fullgraph=True, **options)


@on_targets()
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([Case(batch=3, q_len=n, causal=True, **GROUPED) for n in (19, 37)], id="causal"),
        pytest.param(
            [Case(q_len=1, k_len=n, padding=("left", "gap"), backward=False, **GROUPED) for n in (19, 140)], id="decode"
        ),
        pytest.param(
            [Case(**EVERYTHING, packed=lengths, padding=("holes",)) for lengths in ((20, 0, 9, 1), (3, 4, 5, 1, 21))],
            id="everything",
        ),
    ],
)
def test_one_graph_serves_every_length(target, cases):
    calls = [case.build(target.device, usual_dtype(target)) for case in cases]
    attention = compiled(target, calls[0][0], dynamic=True)
    assert_conforms(attention, *calls[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_conforms(attention, *calls[1])


@on_targets()
def test_compiled_dropout_is_random_and_backward_uses_its_mask(target):
    arguments, d_out = Case(q_len=30, head_dim=64).build(target.device, usual_dtype(target))
    arguments["dropout"] = 0.3
    attention = compiled(target, arguments)
    assert not torch.equal(kept_weights(attention, arguments), kept_weights(attention, arguments))
    attention = seeded(attention, 1)
    assert_conforms(attention, arguments, d_out, kept=kept_weights(attention, arguments))


@on_targets(lambda target: target.backend == "cpu" or target in (("triton", "cuda"), ("sdpa", "cuda")))
def test_inductor_accepts_the_strides(target):
    """Inductor asserts that each result has the strides that the fake kernel promised."""
    case = Case(batch=2, q_len=35, causal=True, layout="heads_first")
    arguments, d_out = case.build(target.device, usual_dtype(target))
    target.attention(**arguments)
    attention = torch.compile(lambda **given: ops.attention(**given, backend=target.backend), fullgraph=True)
    assert_accurate(evaluate(attention, arguments, d_out), arguments, d_out)


def test_compiled_code_still_checks_cu_seqlens():
    q = torch.randn(1, 8, 2, 4)
    attention = torch.compile(ops.attention, backend="aot_eager", fullgraph=True)
    attention(q, q, q, cu_seqlens=torch.tensor([0, 3, 8]))
    with pytest.raises(ValueError, match="cu_seqlens must run from 0"):
        attention(q, q, q, cu_seqlens=torch.tensor([0, 3, 80]))


def test_an_exported_program_reads_the_mask_it_is_given():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, key_mask):
            return ops.attention(q, k, v, causal=True, key_mask=key_mask)

    traced, later = (Case(causal=True, padding=(kind,)).build("cpu", torch.float32)[0] for kind in ("right", "left"))
    names = ("q", "k", "v", "key_mask")
    program = torch.export.export(Layer(), tuple(traced[name] for name in names)).module()
    assert_accurate({"out": program(*(later[name] for name in names))}, later, None)


@on_targets(lambda target: target.backend != "sdpa")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(batch=2, q_len=18, causal=True, layout="heads_first"), id="causal"),
        pytest.param(Case(**EVERYTHING | {"window": 9}, q_len=18, padding=("holes",)), id="everything"),
    ],
)
def test_opcheck(target, case):
    arguments, d_out = case.build(target.device, torch.float32)
    target.attention(**arguments)
    problem = problem_of(arguments)
    forward, backward = torch.ops.attune.attention_forward, torch.ops.attune.attention_backward
    results = forward(target.backend, *problem)
    torch.library.opcheck(
        backward.default,
        (target.backend, *results, d_out, problem.bias is not None, *problem),
        test_utils=("test_schema", "test_faketensor"),
    )
    for x in problem[:5]:
        if x is not None:
            x.requires_grad_()
    torch.library.opcheck(forward.default, (target.backend, *problem))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_second_derivative_is_refused_and_never_wrong(backend):
    q = torch.randn(1, 5, 2, 4, requires_grad=True)
    (d_q,) = torch.autograd.grad(ops.attention(q, q, q, backend=backend).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative"):
        d_q.sum().backward()
