"""Judges a recurrence's output, state and gradients against float64."""

import contextlib
import functools
import math
import warnings

import torch
from torch import Tensor

from optimum.attune import ops
from tests.ops.attention_oracle import TOLERANCE, relative_error
from tests.ops.recurrences.cases import DECAY, STATE_PARTS
from tests.ops.recurrences.closed_forms import closed_form

CHAINED = "d_log_rate"  # The gradient of d, for a log decay of -exp(d): a strong gate multiplies any error.


@functools.cache
def on_backend(operation, backend):
    return functools.partial(getattr(ops, operation), backend=backend)


def parts_of(state):
    return () if state is None else (state,) if isinstance(state, Tensor) else tuple(state)


def map_floats(function, arguments):
    """The arguments, with `function` applied to every float tensor, the state's too."""

    def apply(x):
        if isinstance(x, tuple):
            return tuple(map(function, x))
        return function(x) if isinstance(x, Tensor) and x.is_floating_point() else x

    return {name: apply(x) for name, x in arguments.items()}


def differentiable(operation, arguments):
    found = {name: x for name, x in arguments.items() if len(name) == 1 or name == "beta"}
    return found | dict(zip(STATE_PARTS[operation], parts_of(arguments.get("initial_state")), strict=False))


def _results(call, out, state):
    assert (state is not None) == call.arguments["output_final_state"]
    if state is None:
        return {"out": out}
    assert isinstance(state, Tensor if len(STATE_PARTS[call.operation]) == 1 else tuple)
    if not call.invariant:
        return {"out": out} | dict(zip(STATE_PARTS[call.operation], parts_of(state), strict=True))
    numerator, denominator, top = state
    empty = denominator == 0
    denominator = denominator.masked_fill(empty, 1)
    return {"out": out, "mean": numerator / denominator, "log_weight": (top + denominator.log()).masked_fill(empty, 0)}


def evaluate(function, call):
    """The results, and if the call has a loss every gradient, by name."""
    if not call.seeds:
        with torch.no_grad():
            return _results(call, *function(**call.arguments))
    arguments = map_floats(lambda x: x.detach().requires_grad_(), call.arguments)
    leaves = differentiable(call.operation, arguments)
    results = _results(call, *function(**arguments))
    used = [results[name] for name in call.seeds]
    gradients = torch.autograd.grad(used, list(leaves.values()), list(call.seeds.values()), materialize_grads=True)
    found = {name: x.detach() for name, x in results.items()}
    return found | {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def in_float64(call):
    return call._replace(
        arguments=map_floats(Tensor.double, call.arguments), seeds=map_floats(Tensor.double, call.seeds)
    )


def errors(actual, expected, call):
    fallback = max([seed.double().norm().item() for seed in call.seeds.values()], default=1.0)
    actual, expected = dict(actual), dict(expected)
    if "max" in expected:  # That of a sequence with no token would drown the others.
        empty = expected["max"] < -1e37
        assert torch.equal(actual["max"] < -1e37, empty)
        actual["max"], expected["max"] = actual["max"].masked_fill(empty, 0), expected["max"].masked_fill(empty, 0)
    if call.seeds:
        name = DECAY[call.operation]
        decay = call.arguments[name].double().nan_to_num(neginf=0.0)
        actual[CHAINED], expected[CHAINED] = actual[f"d_{name}"] * decay, expected[f"d_{name}"] * decay
    return {name: relative_error(actual[name], expected[name], fallback) for name in expected}


def limits_for(call, expected=None):
    """1e-4 in float32. In half precision, twice the error of plain PyTorch, or else one rounding of the result."""
    dtype = call.arguments["k"].dtype
    if dtype in TOLERANCE:
        narrowest = max(TOLERANCE[x.dtype] for x in differentiable(call.operation, call.arguments).values())
        return lambda name: narrowest
    # wkv4 has no matrix product to round for, so the usual loop with its float32 state is the one to match.
    plain = evaluate(on_backend("wkv4", "reference") if call.operation == "wkv4" else closed_form, call)
    found = errors(plain, expected or answer(call), call)
    assert all(map(math.isfinite, found.values())), found

    def limit(name):
        result = plain[f"d_{DECAY[call.operation]}" if name == CHAINED else name]
        return max(2 * found[name], torch.finfo(result.dtype).eps / 2, TOLERANCE[torch.float32])

    return limit


def answer(call, oracle=None):
    """What `evaluate` should give. `oracle` computes the operation in float64, and is the reference by default."""
    return evaluate(oracle or on_backend(call.operation, "reference"), in_float64(call))


def assert_accurate(actual, call, expected=None, limit=None):
    """`expected` is from `answer`, and `limit` from `limits_for`."""
    expected = expected or answer(call)
    assert actual.keys() == expected.keys()
    k = call.arguments["k"]
    dtypes = {"out": k.dtype} | {f"d_{name}": x.dtype for name, x in differentiable(*call[:2]).items()}
    for name, value in actual.items():
        dtype = dtypes.get(name, torch.promote_types(k.dtype, torch.float32))
        assert (value.shape, value.dtype, value.device) == (expected[name].shape, dtype, k.device), name
    not_finite = [name for name, value in actual.items() if not value.isfinite().all()]
    assert not not_finite, f"not finite: {not_finite}"

    limit = limit or limits_for(call, expected)
    found = errors(actual, expected, call)
    wrong = [f"{name}: {error:.2e} > {limit(name):.2e}" for name, error in found.items() if not error <= limit(name)]
    assert not wrong, f"relative errors {wrong}"
    if call.seeds:
        decay = DECAY[call.operation]
        assert not actual[f"d_{decay}"][call.arguments[decay] == -math.inf].any(), "a gate at -inf has a gradient"
    if (real := call.arguments.get("key_mask")) is not None:
        for name in {"out", "d_k", "d_v"} & actual.keys():
            assert not actual[name][~real].any(), f"{name} is not zero under the mask"


@contextlib.contextmanager
def new_memory_is_nan():
    """So that an element which a kernel never writes cannot be right by luck."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*[dD]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_conforms(function, call, expected=None, limit=None):
    """The call is accurate, leaves what it was given as it was, and returns none of it."""
    given = differentiable(*call[:2]) | {f"the gradient of {name}": seed for name, seed in call.seeds.items()}
    before = {name: (x.clone(), x._version) for name, x in given.items()}
    with new_memory_is_nan():
        actual = evaluate(function, call)
    results = {x.untyped_storage().data_ptr() for name, x in actual.items() if x.numel() and name[:2] != "d_"}
    for name, (values, version) in before.items():
        x = given[name]
        assert ((x == values) | (x.isnan() & values.isnan())).all(), f"{name} was modified"
        assert x._version == version, f"{name} was written in place"
        assert x.untyped_storage().data_ptr() not in results, f"a result shares memory with {name}"
    assert_accurate(actual, call, expected, limit)
    return actual


@functools.lru_cache(maxsize=32)
def _shared_answer(case, dtype, seed, oracle):
    """The CPU's backends run the same cases one after the other."""
    return answer(case.build("cpu", dtype, seed), oracle)


def check(target, case, dtype=torch.float32, *, seed=0, through=lambda function: function, oracle=None, limit=None):
    """Run a case on a target. `through` wraps the operation in something that must not change its results."""
    call = case.build(target.device, dtype, seed)
    expected = _shared_answer(case, dtype, seed, oracle) if target.device == "cpu" else answer(call, oracle)
    return assert_conforms(through(getattr(target, case.operation)), call, expected, limit)


def in_pieces(cuts):
    """For `through`: one call for each stretch between the cuts, joined by the state."""

    def through(function):
        def joined(initial_state=None, output_final_state=False, **arguments):
            outs, state = [], initial_state
            for span in map(slice, [0, *cuts], [*cuts, None]):
                timed = {name: x for name, x in arguments.items() if name == "key_mask" or getattr(x, "ndim", 0) > 2}
                piece = {name: x[:, span] for name, x in timed.items()}
                out, state = function(**arguments | piece, initial_state=state, output_final_state=True)
                outs.append(out)
            return torch.cat(outs, dim=1), state if output_final_state else None

        return joined

    return through
