"""Bad input gets one clear error that names the argument, before any backend sees it."""

import math
import warnings

import pytest
import torch

from optimum.attune import BackendError, ops
from optimum.attune.ops._checks import MAX_LENGTH
from tests.ops.recurrences.cases import DECAY, OPERATIONS, STATE_PARTS, Case, each_gated_operation, each_operation
from tests.ops.recurrences.oracle import differentiable, map_floats, parts_of

INPUTS = {"wkv4": "kvwu", "wkv6": "rkvwu", "gsa": "qkvsg"}


def valid(operation, device="cpu", **fields):
    case = Case(
        operation, **{"batch": 1, "length": 8, "channels": 4, "key_dim": 3, "value_dim": 5, "slots": 6} | fields
    )
    return case.build(device, torch.float32).arguments


def assert_refused(operation, error, *words, **changes):
    with pytest.raises(error) as caught:
        getattr(ops, operation)(**valid(operation) | changes)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(("operation", "name"), [(op, name) for op in OPERATIONS for name in INPUTS[op]])
def test_a_bad_tensor_is_named(operation, name):
    x = valid(operation)[name]
    for wrong in (None, x.numpy(), x.long(), x.to(torch.complex64), x.to_sparse()):
        assert_refused(operation, TypeError, f"{name} must", **{name: wrong})
    for wrong in (x[None], x[0], x[..., :0]):
        assert_refused(operation, ValueError, f"{name} must have shape [", str(list(wrong.shape)), **{name: wrong})
    if name != INPUTS[operation][0]:
        assert_refused(operation, ValueError, f"{name} is on device meta", **{name: x.to("meta")})
        assert_refused(operation, ValueError, f"{name} must have shape [", **{name: torch.cat([x, x])})
    if name in "kv" and name != INPUTS[operation][0]:
        assert_refused(operation, TypeError, f"{name} must have the dtype of", **{name: x.half()})


@each_operation
def test_a_bad_state_is_named(operation):
    parts = parts_of(valid(operation)["initial_state"])
    for index, part in enumerate(parts):
        name = "initial_state" if operation == "wkv6" else f"initial_state's {STATE_PARTS[operation][index]}"
        bad = [(part.transpose(-1, -2), ValueError), (torch.cat([part, part]), ValueError), (part[0], ValueError)]
        for wrong, error in [*bad, (part.to("meta"), ValueError), (part.long(), TypeError), ("zeros", TypeError)]:
            state = wrong if operation == "wkv6" else (*parts[:index], wrong, *parts[index + 1 :])
            assert_refused(operation, error, name, initial_state=state)
    for state in [parts] if operation == "wkv6" else [parts[0], parts[1:], (*parts, parts[0])]:
        assert_refused(operation, TypeError, "initial_state must be a", initial_state=state)
    assert_refused(operation, ValueError, "initial_state", "N=2", cu_seqlens=torch.tensor([0, 3, 8]))


@each_operation
def test_bad_options_are_named(operation):
    for bounds in ([1, 8], [0, 7], [0, 9], [0, 5, 3, 8], [0], [[0, 8]]):
        assert_refused(operation, ValueError, "cu_seqlens", cu_seqlens=torch.tensor(bounds), initial_state=None)
    for bounds in ([0, 8], torch.tensor([0.0, 8.0])):
        assert_refused(operation, TypeError, "cu_seqlens", cu_seqlens=bounds)
    assert_refused(operation, ValueError, "batch of 1", **valid(operation, batch=2), cu_seqlens=torch.tensor([0, 8]))
    assert_refused(operation, TypeError, "output_final_state", output_final_state=1)
    assert_refused(operation, BackendError, "unknown backend 'quantum'", backend="quantum")
    assert_refused(operation, BackendError, f"does not implement {operation}", backend="sdpa")


@each_operation
def test_a_sequence_past_the_limit_is_refused_at_once(operation):
    timed = {name: x for name, x in valid(operation).items() if name in INPUTS[operation] and x.ndim > 2}
    huge = {name: x[:, :1].expand(1, MAX_LENGTH + 1, *x.shape[2:]) for name, x in timed.items()}
    assert_refused(operation, ValueError, "limit", **huge)


@each_gated_operation
def test_a_bad_scale_is_named(operation):
    for scale in (torch.tensor(0.5), "0.5", True):
        assert_refused(operation, TypeError, "scale", scale=scale)
    for scale in (math.nan, math.inf, 1e40):
        assert_refused(operation, ValueError, "scale", "finite", scale=scale)


@pytest.mark.parametrize(("operation", "name"), [(op, name) for op in OPERATIONS for name in INPUTS[op][:-2]])
def test_under_autocast_any_one_value_may_be_narrower(operation, name):
    arguments = valid(operation)
    narrow = arguments.pop(name).bfloat16()
    with torch.autocast("cpu"):
        actual = getattr(ops, operation)(**arguments, **{name: narrow})
    torch.testing.assert_close(actual, getattr(ops, operation)(**arguments, **{name: narrow.float()}), rtol=0, atol=0)


def test_a_bad_key_mask_is_named():
    assert_refused("wkv4", TypeError, "key_mask", "torch.bool", key_mask=torch.ones(1, 8))
    for mask in (torch.ones(8), torch.ones(1, 7), torch.ones(2, 8), torch.ones(1, 8, device="meta")):
        assert_refused("wkv4", ValueError, "key_mask", key_mask=mask.bool())


def test_heads_that_do_not_divide_are_named():
    assert_refused("gsa", ValueError, "does not divide", "[B, T, H, K]", q=torch.ones(1, 8, 3, 3))


@each_operation
def test_a_state_may_be_a_list_and_of_any_float_dtype(operation):
    arguments = valid(operation)
    narrow = [part.bfloat16().requires_grad_() for part in parts_of(arguments.pop("initial_state"))]

    def run(parts):
        return getattr(ops, operation)(**arguments, initial_state=parts if len(parts) > 1 else parts[0])

    out, state = run(narrow)
    torch.testing.assert_close((out, state), run(tuple(part.float() for part in narrow)), rtol=0, atol=0)
    assert {gradient.dtype for gradient in torch.autograd.grad(out.sum(), narrow)} == {torch.bfloat16}


@each_operation
def test_meta_tensors_give_shapes(operation):
    """So no value is read on the host, not even to see that a decay is a logarithm."""
    arguments = map_floats(torch.Tensor.requires_grad_, valid(operation, "meta", packed=(3, 0, 5)))
    out, state = getattr(ops, operation)(**arguments)
    leaves = list(differentiable(operation, arguments).values())
    assert (out.device.type, out.shape[:2], out.shape[-1]) == ("meta", (1, 8), arguments["v"].shape[-1])
    assert [x.shape for x in parts_of(state)] == [x.shape for x in parts_of(arguments["initial_state"])]
    assert [x.shape for x in torch.autograd.grad(out.sum(), leaves)] == [x.shape for x in leaves]


@pytest.mark.parametrize("operation", DECAY)
def test_a_decay_given_as_a_factor_is_named(operation):
    arguments, name = Case(operation, length=3, gates="0").build("cpu", torch.float32).arguments, DECAY[operation]
    function = getattr(ops, operation)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        function(**arguments)
    with pytest.warns(UserWarning, match=f"{operation}'s `{name}` must be the logarithm .* 0.9,") as caught:
        function(**arguments | {name: arguments[name] + 0.9})
    assert caught[0].filename == __file__
