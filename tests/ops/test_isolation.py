"""One sequence's values never reach another, not even those that a weight of zero does not cancel."""

import itertools
import math

import pytest
import torch

from optimum.attune import ops
from tests.ops import attention_oracle
from tests.ops.attention_cases import EVERYTHING, GROUPED, Case
from tests.ops.recurrences import cases as recurrence_cases
from tests.ops.recurrences import oracle as recurrence_oracle
from tests.ops.targets import TARGETS, Target, usual_dtype

# The last is finite, but its products overflow.
POISONS = (math.nan, math.inf, -3e38)
LENGTHS = (19, 0, 21, 3, 37)
SICK = 2

ATTENTION = {
    "packed": Case(packed=LENGTHS),
    "packed_causal": Case(packed=LENGTHS, causal=True, **GROUPED),
    "packed_padded": Case(packed=LENGTHS, causal=True, padding=("right_a_little",)),
    "packed_holes": Case(packed=LENGTHS, padding=("holes",), bias="1h1k"),
    "packed_everything": Case(**EVERYTHING, packed=LENGTHS, padding=("holes",), value_dim=16),
    "packed_long": Case(packed=(300, 0, 270, 3, 290), causal=True, heads=4),
    "rows": Case(batch=4, q_len=20, causal=True),
    "rows_padded": Case(padding=("left", "right", "holes", "both"), q_len=20, **GROUPED),
}


def each_target(wanted=lambda target: True):
    targets = [Target("reference", "cpu"), *filter(wanted, TARGETS)]
    return pytest.mark.parametrize("target", [pytest.param(it, id=str(it), marks=it.marks) for it in targets])


def sick_tokens(packed, like):
    """Bool [B, T]."""
    sick = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
    if packed:
        bounds = [0, *itertools.accumulate(packed)]
        sick[0, bounds[SICK] : bounds[SICK + 1]] = True
    else:
        sick[SICK] = True
    return sick


def poisoned(x, tokens, value):
    """`value` in the first and the last of the tokens, which lie next to other sequences."""
    x, places = x.clone(), tokens.nonzero()
    for row, token in places[[0, -1]].tolist():
        x[row, token] = value
    return x


def assert_attention_isolates(attention, case, arguments, d_out, poisons):
    sick = sick_tokens(case.packed, d_out)
    clean = attention_oracle.evaluate(attention, arguments, d_out)
    for name, value in itertools.product(("q", "k", "v", "d_out"), poisons):
        given = arguments | {"d_out": d_out}
        given[name] = poisoned(given[name], sick & arguments.get("key_mask", True), value)
        seed = given.pop("d_out")
        found = attention_oracle.evaluate(attention, given, seed)
        for result in ("out", "d_q", "d_k", "d_v"):
            torch.testing.assert_close(found[result][~sick], clean[result][~sick], msg=f"{value} in {name}: {result}")
        if "d_bias" in found:
            torch.testing.assert_close(found["d_bias"][..., ~sick[0]], clean["d_bias"][..., ~sick[0]])
        if not math.isfinite(value):
            shown = {"q": ("out", "d_k"), "k": ("out", "d_q"), "v": ("out", "d_q"), "d_out": ("d_q", "d_v")}[name]
            assert not any(found[result][sick].isfinite().all() for result in shown), f"{value} in {name} was hidden"


@each_target()
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_attention(target, name):
    if target.interpreted and name == "packed_long":
        pytest.skip("too slow to interpret")
    case = ATTENTION[name]
    arguments, d_out = case.build(target.device, usual_dtype(target))
    assert_attention_isolates(target.attention, case, arguments, d_out, POISONS[: 1 if target.interpreted else None])


@each_target(lambda target: target.backend in ("cpu", "portable"))
def test_attention_with_dropout(target):
    def attention(**arguments):
        torch.manual_seed(0)
        return target.attention(**arguments, dropout=0.1)

    case = ATTENTION["packed_causal"]
    assert_attention_isolates(attention, case, *case.build(target.device, torch.float32), POISONS)


@each_target(lambda target: target.backend in ("cpu", "portable"))
def test_compiled_attention(target):
    torch.compiler.reset()
    attention = torch.compile(
        lambda **arguments: ops.attention(**arguments, backend=target.backend), backend="aot_eager", fullgraph=True
    )
    case = ATTENTION["packed_holes"]
    arguments, d_out = case.build(target.device, torch.float32)
    attention_oracle.assert_conforms(attention, arguments, d_out)
    assert_attention_isolates(attention, case, arguments, d_out, POISONS)


@each_target(lambda target: target.backend != "sdpa")
@recurrence_cases.each_operation
@pytest.mark.parametrize("layout", ["packed", "rows", "step"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_recurrences(target, operation, layout):
    sizes = {
        "packed": {"packed": (3, 0, 66, 2)},
        "rows": {"batch": 4, "length": 5},
        "step": {"batch": 4, "length": 1, "loss": ()},
    }[layout]
    case = recurrence_cases.Case(operation, heads=1, value_dim=16, slots=16, **sizes)
    call = case.build(target.device, torch.float32)
    sick, state = sick_tokens(case.packed, call.arguments["k"]), call.arguments["initial_state"]
    healthy = torch.arange(4, device=target.device) != SICK
    parts = recurrence_cases.STATE_PARTS[operation]
    per_token = [name for name, x in call.arguments.items() if len(name) == 1 and x.ndim > 2]

    def in_state(x, value):
        return x.masked_fill(~healthy.view(-1, *[1] * (x.ndim - 1)), value)

    def poisoned_calls(value):
        inputs = {name: poisoned(call.arguments[name], sick, value) for name in per_token}
        inputs |= recurrence_oracle.map_floats(lambda x: in_state(x, value), {"initial_state": state})
        seeds = {
            name: poisoned(x, sick, value) if name == "out" else in_state(x, value) for name, x in call.seeds.items()
        }
        if target.interpreted:  # All at once, to save time.
            return [call._replace(arguments=call.arguments | inputs, seeds=seeds)]
        calls = [call._replace(arguments=call.arguments | {name: x}) for name, x in inputs.items()]
        return calls + [call._replace(seeds=call.seeds | {name: x}) for name, x in seeds.items()]

    clean = recurrence_oracle.evaluate(getattr(target, operation), call)
    for sick_call in (*poisoned_calls(math.nan), *poisoned_calls(math.inf)):
        found = recurrence_oracle.evaluate(getattr(target, operation), sick_call)
        assert not all(x.isfinite().all() for x in found.values()) or operation == "wkv4"
        for name in found:
            if name.removeprefix("d_") in ("out", *per_token, *parts):  # The others are summed over sequences.
                others = healthy if name.removeprefix("d_") in parts else ~sick
                torch.testing.assert_close(found[name][others], clean[name][others], msg=name)
