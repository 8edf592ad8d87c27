"""Which backend runs a call: reasons, precedence, caching, and other people's backends."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from optimum.attune import Backend, BackendError, Call, ops, register_backend, use_backend
from optimum.attune.backends import registry

Q = torch.ones(1, 20, 2, 8)
CALL = Call("attention", Q.device, Q.dtype, 8, 8)


class Stamp(Backend):
    """Returns its own number times q, so that a result tells who computed it."""

    def __init__(self, name="stamp", number=2, rank=None, against=lambda call: []):
        self.name, self.number, self.rank, self.against = name, number, rank, against
        self.asked = []

    def reasons(self, call):
        self.asked.append(call)
        return self.against(call)

    def priority(self, call):
        return self.rank

    def attention(self, q, k, v, **options):
        return q * self.number


def who_runs(q=Q, **options):
    """1 from a real backend, which averages the ones; otherwise a stamp's number."""
    return ops.attention(q, q, q, **options).mean().round()


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_backends", dict(registry.all_backends()))
    monkeypatch.setattr(registry, "_choices", {})
    for number, name in enumerate(("two", "three", "four"), start=2):
        register_backend(Stamp(name, number))


def test_the_automatic_choice_follows_the_device():
    assert registry.chosen_name(CALL) == "cpu"
    assert registry.chosen_name(CALL._replace(device=torch.device("meta"))) == "portable"


def test_verdicts_put_the_choice_first_and_explain_the_rest():
    verdicts = registry.verdicts(CALL._replace(device=torch.device("meta")))
    assert verdicts[0] == ("portable", [], 10)
    reasons = {verdict.backend: verdict.reasons for verdict in verdicts}
    assert reasons["reference"] == []
    assert all(reasons[name] for name in ("triton", "sdpa", "cpu"))
    refused = [bool(verdict.reasons) for verdict in verdicts]
    assert refused == sorted(refused)


def test_precedence_is_argument_then_block_then_environment_then_automatic(monkeypatch):
    assert who_runs() == 1
    monkeypatch.setenv("ATTUNE_BACKEND", "two")
    assert who_runs() == 2
    with use_backend("three"):
        assert who_runs() == 3
        assert who_runs(backend="four") == 4
    assert who_runs() == 2
    monkeypatch.setenv("ATTUNE_BACKEND", "")
    assert who_runs() == 1


def test_blocks_nest_and_none_lifts_the_outer_one():
    with use_backend("two"):
        with use_backend("three"):
            assert who_runs() == 3
        with use_backend(None):
            assert who_runs() == 1
        assert who_runs() == 2


def test_a_block_ends_when_its_body_raises():
    with pytest.raises(KeyError), use_backend("two"):
        raise KeyError
    assert who_runs() == 1


def test_a_block_belongs_to_its_thread():
    everyone_is_inside, seen = threading.Barrier(3, timeout=30), {}

    def work(name):
        with use_backend(name):
            everyone_is_inside.wait()
            seen[name] = who_runs()
            everyone_is_inside.wait()

    threads = [threading.Thread(target=work, args=(name,)) for name in ("two", "three")]
    for thread in threads:
        thread.start()
    everyone_is_inside.wait()
    seen["outside"] = who_runs()
    everyone_is_inside.wait()
    for thread in threads:
        thread.join()
    assert seen == {"two": 2, "three": 3, "outside": 1}


def test_a_block_reaches_a_layer_that_backward_recomputes(device):
    q = Q.to(device, copy=True).requires_grad_()
    with use_backend("three"):
        checkpoint(ops.attention, q, q, q, use_reentrant=True).sum().backward()
    assert q.grad.unique().tolist() == [3]


def test_compiled_code_follows_the_blocks():
    torch.compiler.reset()
    compiled = torch.compile(who_runs, backend="eager", fullgraph=True)
    seen = [compiled()]
    for name in ("two", "three", "two"):
        with use_backend(name):
            seen.append(compiled())
    assert [*seen, compiled()] == [1, 2, 3, 2, 1]


def test_an_unknown_name_is_refused_with_its_source_and_the_known_names(monkeypatch):
    with pytest.raises(BackendError, match=r"^use_backend: unknown backend 'fast'.*portable"), use_backend("fast"):
        pass
    monkeypatch.setenv("ATTUNE_BACKEND", "fast")
    with pytest.raises(BackendError, match=r"^ATTUNE_BACKEND: unknown backend 'fast'.*portable"):
        who_runs()
    assert who_runs(backend="two") == 2


def test_a_backend_asked_for_by_name_runs_or_raises(monkeypatch):
    register_backend(Stamp(against=lambda call: ["no window", "really"] if "window" in call.features else []))
    refusal = pytest.raises(BackendError, match=r"'stamp' cannot run this attention call: no window; really")
    assert who_runs(backend="stamp") == 2
    with refusal:
        who_runs(backend="stamp", window=3)
    with refusal, use_backend("stamp"):
        who_runs(window=3)
    monkeypatch.setenv("ATTUNE_BACKEND", "stamp")
    with refusal:
        who_runs(window=3)


def test_the_highest_able_priority_wins():
    assert who_runs() == 1
    register_backend(Stamp("low", 5, rank=1))
    assert who_runs() == 1
    register_backend(Stamp("high", 6, rank=999, against=lambda call: ["no"] * ("causal" in call.features)))
    assert (who_runs(), who_runs(causal=True)) == (6, 1)


def test_with_no_able_backend_the_error_lists_every_reason():
    with pytest.raises(BackendError, match=r"(?s)no backend can run.*cpu: does not implement sorting"):
        registry.chosen_name(CALL._replace(operation="sorting"))


def test_a_failing_check_is_a_reason_and_spares_the_others():
    register_backend(Stamp(rank=999, against=lambda call: 1 / 0))
    assert who_runs() == 1
    with pytest.raises(BackendError, match="ZeroDivisionError"):
        who_runs(backend="stamp")


def test_a_choice_is_made_once_for_all_lengths_and_batches():
    register_backend(stamp := Stamp(rank=999))
    for q in (Q, Q, torch.ones(3, 50, 2, 8)):
        who_runs(q)
    assert stamp.asked == [CALL]
    who_runs(Q.double())
    assert stamp.asked == [CALL, CALL._replace(dtype=torch.float64)]


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("causal", {"causal": True}),
        ("key_mask", {"key_mask": torch.ones(1, 20, dtype=torch.bool)}),
        ("cu_seqlens", {"cu_seqlens": torch.tensor([0, 20])}),
        ("window", {"window": 19}),
        ("softcap", {"softcap": 1.0}),
        ("sinks", {"sinks": torch.ones(2)}),
        ("bias", {"bias": torch.ones(20)}),
        ("dropout", {"dropout": 0.1}),
        ("grouped_heads", {"q": torch.ones(1, 20, 4, 8)}),
        ("unequal_lengths", {"q": torch.ones(1, 21, 2, 8)}),
        ("short_query", dict.fromkeys("qkv", Q[:, :16])),
        ("backward", {"v": Q.clone().requires_grad_()}),
    ],
)
def test_a_backend_is_told_of_each_feature(feature, options):
    register_backend(stamp := Stamp())
    ops.attention(**dict.fromkeys("qkv", Q) | options, backend="stamp")
    assert stamp.asked == [CALL._replace(features=frozenset([feature]))]


def test_a_class_may_be_registered():
    register_backend(Stamp)
    assert who_runs(backend="stamp") == 2


def test_a_taken_name_needs_replace():
    with pytest.raises(ValueError, match="'two' is already registered"):
        register_backend(Stamp("two", 7))
    assert who_runs(backend="two") == 2
    register_backend(Stamp("two", 7), replace=True)
    assert who_runs(backend="two") == 7


@pytest.mark.parametrize(
    ("backend", "error"), [("cpu", TypeError), (object, TypeError), (Backend, ValueError), (Stamp(""), ValueError)]
)
def test_what_is_not_a_named_backend_is_refused(backend, error):
    before = dict(registry.all_backends())
    with pytest.raises(error, match=r"^backend"):
        register_backend(backend)
    assert registry.all_backends() == before
