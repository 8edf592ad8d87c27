"""The `hpu` backend, beyond the matrix."""

import dataclasses
import itertools

import pytest
import torch

from optimum.attune import Call, ops
from optimum.attune.backends import registry
from optimum.attune.benchmarking.environment import describe
from optimum.attune.benchmarking.inventory import present_devices
from optimum.attune.benchmarking.meters import best_device
from optimum.attune.benchmarking.model_bench import measure, tasks
from optimum.attune.benchmarking.timing import time_rivals
from tests.backends.test_hpu_recurrences import SHAPES, TOKENS, work_of
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.crossing import on_device
from tests.matrix.models import expected_and_patched, moved
from tests.matrix.test_attention import assert_conforms_with_constant_bias
from tests.ops.attention_cases import SMALL, Case
from tests.ops.attention_oracle import assert_accurate, assert_conforms, evaluate

HPU = torch.device("hpu", 0)
RECURRENCES = ["wkv4", "wkv6", "gsa", "gated_delta_rule"]
fused = on_device(ops.attention, HPU, "hpu")


@pytest.mark.parametrize("name", [name for name in SMALL if not name.startswith("layout")])
def test_every_hard_attention_case_that_it_takes(name):
    case = dataclasses.replace(SMALL[name], softcap=None, sinks=())
    check = assert_conforms if case.bias is None else assert_conforms_with_constant_bias
    check(fused, *case.build("cpu", torch.float32))


def test_a_very_low_bias_on_every_key_does_not_reveal_hidden_ones():
    arguments, _ = Case(causal=True).build("cpu", torch.float32)
    assert_accurate({"out": fused(**arguments, bias=torch.tensor(-1e12))}, arguments, None)


def test_dropping_every_weight_gives_zeros():
    arguments, d_out = Case().build("cpu", torch.float32)
    assert not any(x.any() for x in evaluate(fused, arguments | {"dropout": 1.0}, d_out).values())


def test_plain_causal_attention_builds_no_mask():
    arguments = moved(Case(causal=True, heads=4, kv_heads=2).build("cpu", torch.bfloat16)[0], HPU)
    with logged() as log:
        ops.attention(**arguments)
    assert [event for event in log.events if "transpose" not in event and event != "acquire"] == ["FusedSDPA"]


@pytest.mark.parametrize(
    ("dtype", "feature", "reason"),
    [
        (torch.float16, "causal", "float16"),
        (torch.bfloat16, "softcap", "soft cap"),
        (torch.bfloat16, "sinks", "sinks"),
        (torch.bfloat16, "bias_gradient", "no gradient"),
    ],
)
def test_what_it_cannot_do_goes_to_portable_with_a_reason(dtype, feature, reason):
    call = Call("attention", HPU, dtype, 64, 64, frozenset({feature}))
    assert registry.chosen_name(call) == "portable"
    assert reason in registry.verdict("hpu", call).reasons[0]


@pytest.mark.parametrize("operation", ops.__all__)
def test_it_is_the_automatic_choice(operation):
    assert registry.chosen_name(Call(operation, HPU, torch.bfloat16, 64, 64, frozenset({"backward"}))) == "hpu"


def recurrence(operation, length, bounds=None):
    """The log of a forward and backward pass."""
    shape = (1, length, 2, 16)
    shapes = {
        "wkv4": [shape[:3]] * 2 + [(2,)] * 2,
        "wkv6": [shape] * 4 + [(2, 16)],
        "gsa": [shape] * 5,
        "gated_delta_rule": [shape] * 3 + [shape[:3]] * 2,
    }[operation]
    inputs = [(-torch.rand(shape)).to(HPU).requires_grad_() for shape in shapes]
    cu_seqlens = bounds and torch.tensor(bounds).to(HPU)
    with logged() as log:
        getattr(ops, operation)(*inputs, cu_seqlens=cu_seqlens, output_final_state=True)[0].sum().backward()
    return log


@pytest.mark.parametrize("operation", RECURRENCES)
def test_a_recurrence_has_static_shapes_and_no_read(operation):
    first, second = (recurrence(operation, 70, bounds) for bounds in ([0, 3, 3, 70], [0, 40, 69, 70]))
    assert (first.events, first.shapes) == (second.events, second.shapes)
    assert first.reads == []


@pytest.mark.parametrize("operation", RECURRENCES)
def test_a_recurrence_has_no_loop_over_tokens(operation):
    assert len(recurrence(operation, 512).events) - len(recurrence(operation, 256).events) < 256


def test_a_layer_of_the_delta_rule_takes_a_fifth_of_portables_operations(monkeypatch):
    monkeypatch.setitem(SHAPES, "gated_delta_rule", [(*TOKENS, 16, 128)] * 3 + [(*TOKENS, 16)] * 2)
    work = work_of("hpu", "gated_delta_rule")
    assert work.operations <= 11_788 // 5
    assert work.writes_into_views <= 16


def test_the_card_is_found_and_described():
    assert (present_devices()[0], best_device().type) == (HPU, "hpu")
    facts = describe(HPU)
    assert (facts["hardware"], facts["memory"]) == ("simulated Gaudi", torch.hpu.TOTAL_MEMORY)


def test_benchmarks_wait_for_the_card_and_read_its_memory():
    with logged() as log:
        timings = time_rivals({"fill": lambda: torch.ones(1000, device=HPU)}, HPU, min_rounds=2, max_rounds=2)
    assert timings["fill"].peak_memory == 4000
    assert log.events[-1] == "synchronize"
    after_work = {after for before, after in itertools.pairwise(log.events) if "ones" in before}
    assert (after_work == {"mark_step"}) == IS_LAZY


@pytest.mark.parametrize("kind", [tasks.RewardPair, tasks.Generation])
def test_the_bench_runs_and_agrees(kind):
    stock = expected_and_patched("Llama", "cpu")[0].to(HPU)
    task = kind(torch.arange(3, 90), tasks.Sizes(batch_size=2, length=16, new_tokens=2), HPU)
    result = measure.measure(task, stock, measure.patched_twin(stock)[0], rounds=1, progress=print)
    assert result["agreement"]["agrees"]
    assert result["patched"]["peak_memory"] > 0
