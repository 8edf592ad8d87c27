"""What Intel's bridge does to torch, and what the package must do about it."""

import pytest
import torch

from optimum import attune
from optimum.attune.backends import registry
from optimum.attune.backends.hpu import bridge
from optimum.attune.models.gsa.block import ShortConvolution
from optimum.attune.models.recurrent.layout import Layout
from optimum.attune.ops._linear_cross_entropy import linear_cross_entropy
from optimum.attune.ops._rotary import rotary
from optimum.attune.ops._token_log_probs import token_log_probs
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.models import expected_and_patched, gradients_of, moved, prompts, training_step
from tests.patches.tiny import relative_error


@pytest.fixture
def _nothing_known(monkeypatch):
    monkeypatch.setattr(registry, "_choices", {})
    bridge.find.cache_clear()
    yield
    bridge.find.cache_clear()


def test_lazy_mode_hooks_modules_and_wraps_parameters():
    head = expected_and_patched("Llama", "hpu")[1].lm_head
    assert (bool(head._forward_hooks), type(head.weight) is not torch.nn.Parameter) == (IS_LAZY, IS_LAZY)


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "gemma2"])
def test_the_loss_is_fused(name):
    expected, model = expected_and_patched(name, "hpu")
    attune.patch(model, fuse_loss=True)
    batch = prompts(expected)
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    ours, theirs = model.train()(**moved(batch, "hpu")), expected.train()(**batch)
    (ours.loss + theirs.loss.to("hpu")).backward()
    assert (ours.logits, attune.stats(model).paths["loss"].taken) == (None, 1)
    assert relative_error(gradients_of(model), gradients_of(expected)) < 1e-4


def test_a_users_hook_still_counts_beside_the_bridges():
    expected, model = expected_and_patched("Llama", "hpu")
    attune.patch(model, fuse_loss=True)
    seen, ids = [], prompts(expected)["input_ids"].to("hpu")
    for module in (model.lm_head, model.model.layers[0].input_layernorm):
        module.register_forward_hook(lambda module, *rest: seen.append(module))
    assert model.train()(ids, labels=ids).logits is not None
    assert len(seen) == 2


def test_check_leaves_gradient_hooks_silent():
    expected, model = expected_and_patched("Llama", "hpu")
    fired = []
    model.lm_head.weight.register_hook(fired.append)
    assert attune.check(model, moved(prompts(expected), "hpu")) == []
    assert fired == []


@pytest.mark.usefixtures("_nothing_known")
def test_a_call_on_the_cpu_takes_no_card():
    with logged() as log:
        for name in ("Llama", "RWKV-6"):
            stock, model = expected_and_patched(name, "cpu")
            training_step(model.train(), prompts(stock))
            model.eval().generate(**prompts(stock), max_new_tokens=2)
    assert log.events == []
    assert bridge.find.cache_info().currsize == 0  # Importing the bridge would change torch for the whole process.


@pytest.mark.usefixtures("_nothing_known")
def test_a_busy_card_is_not_held_against_later_calls(monkeypatch):
    def busy():
        raise RuntimeError("synStatus=8 [Device not found]")

    q = torch.ones(1, 3, 1, 4)
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(torch.hpu, "init", busy)
        attune.ops.attention(q, q, q)
        assert not isinstance(bridge.find(), str)
    with logged() as log:
        attune.ops.attention(*[q.to("hpu")] * 3)
    assert "FusedSDPA" in log.events


def test_autocast_leaves_rwkv6s_float32_products():
    _, model = expected_and_patched("RWKV-6", "hpu")
    batch = {"input_ids": torch.arange(3, 12)[None], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])}
    with logged() as log, torch.autocast("hpu", torch.bfloat16):
        model(**moved(batch, "hpu"), use_cache=False)
    lowered = {operation for module, operation in log.lowered if module.endswith("time_mix")}
    assert "matmul" in lowered
    assert "mul" not in lowered


def test_autocast_leaves_gsas_convolution_in_float32():
    (convolution := ShortConvolution(8, 4)).reset_parameters()
    arguments = torch.randn(1, 5, 8).to("hpu"), Layout(None, None), None
    with torch.autocast("hpu", torch.bfloat16):
        found = convolution.to("hpu")(*arguments)[0]
    assert torch.equal(found.cpu(), convolution(*arguments)[0].cpu())


def test_autocast_leaves_the_losses_in_float32():
    hidden, weight, targets = torch.randn(9, 16).bfloat16(), torch.randn(99, 16).bfloat16(), torch.arange(9)
    inputs = [x.to("hpu") for x in (hidden, weight, targets)]

    def losses():
        scores = token_log_probs(*inputs, temperature=0.7, softcap=5.0)
        return torch.cat([scores[0], scores[1], linear_cross_entropy(*inputs, softcap=5.0)[None]]).cpu()

    with torch.autocast("hpu", torch.bfloat16):
        found = losses()
    assert torch.equal(found, losses())


def test_the_rotary_embedding_takes_float16():
    q, table = torch.randn(1, 2, 3, 8).half().to("hpu"), torch.randn(1, 3, 8).half().to("hpu")
    with logged() as log:
        rotary(q, q, table, table, backend="hpu")
    assert log.events.count("RotaryPosEmbedding") == 2
