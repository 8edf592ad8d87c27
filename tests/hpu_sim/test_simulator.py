"""The simulator notices what the other tests count on it to notice."""

import pytest
import torch

from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY


def ones(*shape, **options):
    return torch.ones(*shape, device="hpu", **options)


@pytest.mark.parametrize(
    "read",
    [lambda x: x[0].item(), lambda x: bool(x.all()), lambda x: x.tolist(), lambda x: x[x > 0], torch.nonzero],
)
def test_a_host_read_is_charged_to_its_module(read):
    with logged() as log:
        read(ones(3))
    assert log.reads == [__name__]


def test_a_new_size_is_a_new_shape_and_a_new_value_is_not():
    def shapes(size, value):
        with logged() as log:
            (ones(size) * value).sum()
        return log.shapes

    assert shapes(3, 1.0) == shapes(3, 2.0)
    assert shapes(3, 1.0).isdisjoint(shapes(4, 1.0))


def test_what_a_card_would_get_wrong_is_refused():
    with pytest.raises(TypeError, match="float64"):
        ones(3).double()
    with pytest.raises(RuntimeError, match="same device"):
        ones(3) + torch.ones(3)
    with pytest.raises(TypeError, match="gather on int64"):
        torch.ops.aten.gather(ones(3).long(), 0, ones(1).long())
    if IS_LAZY:
        with pytest.raises(OverflowError):
            (ones(3) * 2**40).long()
        with pytest.raises(OverflowError):
            ones(3, dtype=torch.int64) * 2**40


@pytest.mark.parametrize(
    ("rest", "rule"),
    [
        (lambda: (ones(2, 1, 1, 5), 0.0, True), "does not combine"),
        (lambda: (ones(2, 1, 1, 5).log().log(),), "finite"),
        (lambda: (ones(2, 1, 1, 5) * -1e9,), "wholly masked"),
        (lambda: (ones(1, 1, 3, 5),), "shape"),
        (lambda: (ones(2, 1, 1, 5, dtype=torch.bfloat16),), "dtype"),
        (lambda: (ones(2, 1, 1, 5, requires_grad=True),), "no gradient"),
        (lambda: (None, 0.0, None), "is_causal"),
        (lambda: (None, 0.0, False, ones(())), "scale"),
        (lambda: (None, 0.0, False, None, None), "softmax_mode"),
    ],
)
def test_fused_sdpa_keeps_its_rules(rest, rule):
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    with pytest.raises(AssertionError, match=rule):
        FusedSDPA.apply(ones(2, 2, 3, 4), ones(2, 2, 5, 4), ones(2, 2, 5, 4), *rest())


def test_fused_sdpa_is_causal_from_the_top_left():
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    values = torch.arange(5.0, device="hpu").view(1, 1, 5, 1)
    assert FusedSDPA.apply(ones(1, 1, 2, 4), ones(1, 1, 5, 4), values, None, 0.0, True).flatten().tolist() == [0, 0.5]


def test_lengths_are_for_inference_and_leave_the_padding_undefined():
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, rest = ones(1, 1, 3, 4), (None, 0.0, True, None, "None", None, torch.tensor([2]).int().to("hpu"), "right")
    assert FusedSDPA.apply(q, q, q, *rest)[0, 0, :, 0].isnan().tolist() == [False, False, True]
    with pytest.raises(AssertionError, match="inference"):
        FusedSDPA.apply(q.requires_grad_(), q, q, *rest)


def test_autocast_lowers_a_product():
    with logged() as log, torch.autocast("hpu", torch.bfloat16):
        assert ((ones(2) * ones(2)).dtype, (ones(2) + ones(2)).dtype) == (torch.bfloat16, torch.float32)
    assert log.lowered == {(__name__, "mul")}


@pytest.mark.skipif(not IS_LAZY, reason="HPU graphs need lazy mode")
def test_a_graph_repeats_operations_and_not_python():
    x, factors = ones(2), [2.0]
    with torch.hpu.graph(graph := torch.hpu.HPUGraph()):
        y = x.add_(1) * factors[0]
        with pytest.raises(RuntimeError, match="reads the card"):
            y.tolist()
    assert y.tolist() == [4, 4]
    factors[0] = 10.0
    graph.replay()
    assert y.tolist() == [6, 6]


@pytest.mark.skipif(not IS_LAZY, reason="HPU graphs need lazy mode")
def test_a_wrapped_module_gets_a_graph_for_each_new_object():
    module = torch.nn.Module()
    module.forward = lambda x, mask: x + 1
    torch.hpu.wrap_in_hpu_graph(module)
    masks = [object() for _ in range(3)]
    with logged() as log:
        results = [module(ones(1) * at, mask).item() for at, mask in enumerate(masks + masks[:1])]
    assert (results, log.events.count("capture")) == ([1, 2, 3, 4], 3)
