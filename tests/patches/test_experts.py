"""Models with experts against stock."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from optimum import attune
from tests.patches.padding.cases import labelled
from tests.patches.tiny import gradients, relative_error, tiny_model

FIELDS = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_hidden_layers": 1}


@pytest.fixture
def backend(device, monkeypatch):
    """Triton for the experts alone: the interpreter is slow over the rest, which has tests of its own."""
    pytest.importorskip("triton")
    if device.type != "cuda":
        monkeypatch.setattr("optimum.attune.patches.experts.fusing_backend", lambda *call: "triton")


def pair(family, device, **fields):
    stock = tiny_model(family, **fields).to(device).train()
    stock.set_experts_implementation("eager")
    patched = copy.deepcopy(stock)
    attune.patch(patched, skip_padding=True)
    return stock, patched


def assert_same_step(patched, stock, padding="right"):
    batch = labelled(stock, padding)
    ours, theirs = patched(**batch), stock(**batch)
    assert relative_error(ours.loss, theirs.loss) < 1e-5
    assert relative_error(gradients(patched, ours.loss), gradients(stock, theirs.loss)) < 1e-4
    return ours, theirs, batch["attention_mask"].flatten().bool()


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_loss_gradients_and_router_logits_are_stock(family, padding, device):
    stock, patched = pair(family, device, **FIELDS | ({"num_hidden_layers": 2} if family == "gpt_oss" else {}))
    ours, theirs, real = assert_same_step(patched, stock, padding)
    assert relative_error(ours.aux_loss, theirs.aux_loss) < 1e-5
    assert relative_error(ours.router_logits[0][real], theirs.router_logits[0][real]) < 1e-5
    paths = attune.stats(patched).paths
    assert (paths["experts"].taken, paths["padding"].taken) == (stock.config.num_hidden_layers, 1)


@pytest.mark.usefixtures("backend")
def test_every_parameter_gets_a_gradient_when_most_experts_are_idle(device):
    """DDP waits for each one."""
    _, patched = pair("mixtral", device, num_local_experts=64, num_hidden_layers=1)
    patched(ids := torch.tensor([[5, 6]], device=device), labels=ids).loss.backward()
    assert all(it.grad is not None for it in patched.parameters())
    assert 2 <= patched.model.layers[0].mlp.experts.down_proj.grad.flatten(1).any(1).sum() <= 4


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    stock, patched = pair("deepseek_v3", device)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = labelled(stock, "right")
    for model in (stock, patched):
        model(**batch).loss.backward()
    found, expected = (torch.cat([it.grad.flatten() for it in model.parameters()]) for model in (patched, stock))
    assert relative_error(found, expected) < 1e-4
    assert attune.stats(patched).paths["experts"].taken == 2


@pytest.mark.usefixtures("backend")
def test_lora_on_the_experts(device):
    models = []
    for model in pair("mixtral", device, num_hidden_layers=1):
        torch.manual_seed(1)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        models.append(
            get_peft_model(model, LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False))
        )
    assert_same_step(models[1], models[0])
    assert attune.stats(models[1]).paths["experts"].taken == 1


@pytest.mark.usefixtures("backend")
def test_a_changed_module_is_judged_again(device, monkeypatch):
    stock, patched = pair("mixtral", device, num_hidden_layers=1)
    assert_same_step(patched, stock)
    for model in (stock, patched):
        model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
    assert_same_step(patched, stock)
    kind = type(stock.model.layers[0].mlp.experts)
    monkeypatch.setattr(
        kind,
        "forward",
        lambda self, x, chosen, shares: x * self.down_proj.mean() * self.gate_up_proj.mean() * shares[:, :1],
    )
    assert_same_step(patched, stock)
    assert attune.stats(patched).paths["experts"].not_taken == {
        "it does not give the numbers of the fused operation": 1
    }


def test_the_report_says_why_experts_stay_stock():
    model = tiny_model("mixtral")
    model.config._experts_implementation = "sonicmoe"
    details = {it.detail for it in attune.patch(model).entries if it.patch == "experts" and not it.applied}
    assert details == {"MixtralExperts: was loaded with experts_implementation='sonicmoe', which is kept"}
