"""What is particular to the cpu backend: the routes that only large calls take, and the work that it skips."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optimum.attune import BackendError, ops
from optimum.attune.backends import cpu
from optimum.attune.backends.cpu import fused, plan
from tests.backends.work import largest_temporary, problem_of, run_kernels
from tests.ops.attention_cases import EVERY_DTYPE, GROUPED, SMALL, Case
from tests.ops.attention_oracle import assert_accurate, assert_conforms, evaluate, reference
from tests.ops.targets import Target
from tests.ops.test_attention import deterministic_algorithms
from tests.ops.test_attention_dropout import assert_backward_uses_the_mask
from tests.ops.test_attention_properties import assert_random_cases_conform, random_case

CPU = Target("cpu", "cpu")


@pytest.fixture(params=["apart", "joined"])
def _as_if_large(request, monkeypatch):
    """Shrink every threshold, so that small calls are planned and cut up as large ones are."""
    monkeypatch.setattr(cpu.plan, "SMALL_WORK", 0)
    monkeypatch.setattr(cpu, "FEW_KEYS", 0)
    monkeypatch.setattr(plan, "TILE_OVERHEAD", -(2**40) if request.param == "apart" else 2**15)
    monkeypatch.setattr(plan, "CACHED_SCORES", 2**11)
    monkeypatch.setattr(plan, "STRIP_ROWS", 24)
    monkeypatch.setattr(fused, "_STRIP_ROWS", ((20, 7), (50, 16), (math.inf, 40)))
    monkeypatch.setattr(fused, "strips_pay", lambda sequences, length, head_dim: length % 3 > 0)


@pytest.mark.usefixtures("_as_if_large")
class TestPlannedCalls:
    def test_the_table_of_cases(self):
        for name, case in SMALL.items():
            try:
                assert_conforms(CPU.attention, *case.build("cpu", torch.float32))
            except AssertionError as error:
                raise AssertionError(name) from error

    def test_random_calls(self):
        with deterministic_algorithms():  # New tensors start as NaN, which shows a row that no tile wrote.
            assert_random_cases_conform(CPU, range(1000, 1200), torch.float64)

    def test_dropout(self):
        case = Case(q_len=60, head_dim=64, causal=True, padding=("left", "right", "holes"), **GROUPED)
        assert_backward_uses_the_mask(CPU, case, torch.float32)

    def test_a_loss_on_real_tokens_and_a_bias_that_is_not_learned(self):
        for seed in range(2000, 2150):
            arguments, d_out = random_case(seed).build("cpu", torch.float64, seed)
            if d_out is None:
                continue
            if "key_mask" in arguments and d_out.shape[1] == arguments["k"].shape[1]:
                d_out = d_out * arguments["key_mask"][..., None, None]
            fixed = {"bias": arguments.pop("bias", None)}
            actual = evaluate(lambda **given: CPU.attention(**given, **fixed), arguments, d_out)  # noqa: B023
            expected = evaluate(lambda **given: reference(**given, **fixed), arguments, d_out)  # noqa: B023
            torch.testing.assert_close(actual, expected, msg=f"seed {seed}")

    @pytest.mark.parametrize("token", [0, 1, 38, 56, 69])
    @pytest.mark.parametrize("value", [1.0, -1.0])
    def test_one_padded_query_with_a_gradient_still_counts(self, token, value):
        arguments, d_out = Case(padding=("both",)).build("cpu", torch.float32)
        d_out = d_out * arguments["key_mask"][..., None, None]
        d_out[0, token, 1, 5] = value
        assert_conforms(CPU.attention, arguments, d_out)

    @pytest.mark.parametrize("name", EVERY_DTYPE)
    @pytest.mark.parametrize("native", [False, True])
    def test_bfloat16_with_and_without_instructions_for_it(self, name, native, monkeypatch):
        monkeypatch.setattr(fused, "backward_dtype", lambda dtype: dtype if native else torch.float32)
        assert_conforms(CPU.attention, *EVERY_DTYPE[name].build("cpu", torch.bfloat16))


@pytest.mark.parametrize("threads", [2, 64])
def test_the_plan_is_right_for_any_number_of_threads(threads, monkeypatch):
    monkeypatch.setattr(cpu.plan, "SMALL_WORK", 0)
    monkeypatch.setattr(cpu, "FEW_KEYS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_random_cases_conform(CPU, range(3000, 3040))


@pytest.mark.parametrize("shift", [-1e9, 1e9])
def test_a_row_whose_bias_is_all_huge_has_the_gradient_of_its_output(shift):
    """In float32 such a row's weights round to uniform ones, and its `lse` to the bias."""
    arguments, d_out = Case(q_len=40).build("cpu", torch.float32)
    v = arguments["v"].requires_grad_()
    out = CPU.attention(**arguments, bias=torch.full((40, 40), shift))
    torch.testing.assert_close(out, v.mean(dim=1, keepdim=True).expand_as(out))
    torch.testing.assert_close(torch.autograd.grad(out, v, d_out)[0], d_out.mean(dim=1, keepdim=True).expand_as(v))


class ScoreCounter(TorchDispatchMode):
    """Counts the scores handed to the fused kernel or exponentiated by hand, whether or not they are masked."""

    scores = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "flash_attention" in function.__name__:
            q, k = args[1:3] if "backward" in function.__name__ else args[:2]
            self.scores += q.shape[:3].numel() * k.shape[2]
        elif function is torch.ops.aten.exp2_.default:
            self.scores += args[0].numel()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    ("shape", "share"),
    [
        ({"padding": ("right", "left")}, 0.45),
        ({"window": 64, "causal": True}, 0.2),
        ({"packed": (256,) * 4}, 0.26),
        ({"q_len": 512, "batch": 4, "causal": True}, 0.65),
        ({"q_len": 1, "k_len": 16384, "padding": ("right",)}, 0.41),
        ({"q_len": 1, "k_len": 16384, "window": 128}, 0.01),
    ],
    ids=["padding", "window", "packed", "causal", "unused_cache", "decode_window"],
)
def test_masked_work_is_skipped(shape, share, dropout):
    arguments, d_out = Case(**{"q_len": 1024, "heads": 4} | shape).build("cpu", torch.float32)
    with ScoreCounter() as counter, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 1)
        run_kernels("cpu", problem_of(arguments, dropout), d_out)
    every_score = 2 * arguments["q"].shape[:3].numel() * arguments["k"].shape[1]
    assert 0 < counter.scores <= share * every_score


@pytest.mark.parametrize(
    ("shape", "dropout"),
    [({}, 0.1), ({"bias": "1h1k"}, 0.0), ({"value_dim": 4}, 0.0), ({"window": 1000}, 0.0), ({"k_len": 4200}, 0.0)],
    ids=["dropout", "bias", "value_dim", "window", "cached_prefix"],
)
def test_no_temporary_holds_the_score_matrix(shape, dropout):
    arguments, d_out = Case(q_len=4096, heads=1, head_dim=8, causal=True, **shape).build("cpu", torch.float32)
    assert largest_temporary("cpu", problem_of(arguments, dropout), d_out) <= 4200 * 1024


def test_a_key_mask_viewed_from_bytes_counts_every_nonzero_one():
    arguments, d_out = Case(padding=("left", "right"), softcap=3.0).build("cpu", torch.float32)
    viewed = (arguments["key_mask"].to(torch.uint8) * 255).view(torch.bool)
    assert_accurate(evaluate(CPU.attention, arguments | {"key_mask": viewed}, d_out), arguments, d_out)


def test_a_decode_step_is_one_kernel_call_and_views():
    arguments, _ = Case(q_len=1, k_len=100, layout="heads_first", **GROUPED).build("cpu", torch.float32)
    computed = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            computed.extend([] if function.is_view else [function])
            return function(*args, **kwargs or {})

    with Recorder():
        out = CPU.attention(**arguments)
    assert computed == [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    assert_accurate({"out": out}, arguments, None)


def test_other_devices_are_refused():
    q = torch.empty(1, 4, 2, 8, device="meta")
    with pytest.raises(BackendError, match="needs cpu tensors, got meta"):
        ops.attention(q, q, q, backend="cpu")
