import copy
import dataclasses
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from optimum import attune
from optimum.attune.benchmarking import count_budget
from optimum.attune.diagnostics.watch import recorder, replaying

from .models import Net, batch, copy_of, llama, origin, sgd, stopped, tokens, train

GATE, ROOT, TRAP = ("gate", "exp"), ("root", "SqrtBackward0"), ("model.embed_tokens", "div")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("fault", "expected"), [({"strength": 100.0}, GATE), ({"keep": 0.0}, ROOT)])
def test_stops_before_the_optimizer_and_names_the_origin_despite_clipping(tmp_path, device, fused, fault, expected):
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with attune.NanWatch(model, optimizer, tmp_path):
        train(model, optimizer, [batch(device=device), batch(device=device)])
        model(**batch(device=device, **fault)).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        state = [*model.parameters(), *(x for moments in optimizer.state.values() for x in moments.values())]
        before, gradients = copy_of(state), [parameter.grad for parameter in model.parameters()]
        with pytest.raises(attune.NonFiniteGradientError) as caught:
            optimizer.step()
    error = caught.value
    assert all(map(torch.equal, state, before))
    assert all(parameter.grad is gradient for parameter, gradient in zip(model.parameters(), gradients, strict=True))
    assert (error.step, origin(error.finding)) == (3, expected)
    assert str(error.finding) in str(error)
    assert attune.replay(Net().to(device), error.path) == error.finding
    assert origin(attune.replay(Net(), error.path)) == expected
    assert pickle.loads(pickle.dumps(error)).finding == error.finding


def test_a_sound_run_is_bit_for_bit_the_unwatched_one_and_leaves_nothing(tmp_path, device):
    models = [llama().to(device)]
    models.append(copy.deepcopy(models[0]))
    batches = [{"input_ids": ids, "labels": ids} for ids in (tokens(device=device) for _ in range(3))]
    optimizers = list(map(sgd, models))
    with warnings.catch_warnings(), attune.NanWatch(models[1], optimizers[1], tmp_path):
        warnings.filterwarnings("error", "The NaN watch")
        for model, optimizer in zip(models, optimizers, strict=True):
            torch.manual_seed(1)
            train(model, optimizer, batches, lambda output: output.loss.mul_(2) + output["logits"].mean())
    assert all(map(torch.equal, *(model.parameters() for model in models)))
    assert not any([models[1]._forward_hooks, models[1]._forward_pre_hooks, optimizers[1]._optimizer_step_pre_hooks])
    assert not list(tmp_path.iterdir())


def test_one_host_read_for_each_optimizer_step(tmp_path, device):
    model = Net().to(device)
    optimizer, batches = sgd(model), [batch(device=device) for _ in range(3)]
    with attune.NanWatch(model, optimizer, tmp_path), count_budget() as budget:
        for inputs in batches:
            model(**inputs).mean().backward()
        optimizer.step()
    assert budget.total.host_reads == 1


@pytest.mark.gpu
def test_recording_never_waits_for_the_gpu(tmp_path, device):
    model = Net(dropout=0.5).to(device)
    optimizer, inputs = sgd(model), batch(device=device)
    with attune.NanWatch(model, optimizer, tmp_path), warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(model, optimizer, [inputs])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1


def test_accumulation_over_one_buffer_that_the_loop_overwrites(tmp_path, device):
    model = Net().to(device)
    optimizer, inputs = sgd(model), batch(device=device)
    with attune.NanWatch(model, optimizer, tmp_path):
        for strength in (0.0, 100.0, 0.0):
            inputs["strength"].fill_(strength)
            model(**inputs).mean().backward()
        with pytest.raises(attune.NonFiniteGradientError) as caught:
            optimizer.step()
    assert origin(attune.replay(model, caught.value.path)) == GATE


@pytest.mark.parametrize("bad", [0, 1])
def test_reward_pair_on_a_patched_model_replays_on_stock(tmp_path, device, bad):
    model = llama("SequenceClassification").to(device)
    attune.patch(model)
    optimizer = sgd(model)
    with attune.NanWatch(model, optimizer, tmp_path):
        chosen, rejected = (model(tokens(side == bad, device)).logits for side in range(2))
        (-nn.functional.logsigmoid(chosen - rejected)).mean().backward()
        with pytest.raises(attune.NonFiniteGradientError) as caught:
            optimizer.step()
    assert origin(caught.value.finding) == TRAP
    assert attune.replay(llama("SequenceClassification").to(device), caught.value.path) == caught.value.finding


def test_a_fault_in_the_loss_is_laid_to_the_loss(tmp_path):
    error = stopped(Net(), tmp_path, [batch()], loss=lambda output: (output * 0).sqrt().mean())
    assert origin(error.finding) == ("", "loss")
    assert attune.replay(Net(), error.path) == error.finding


def test_an_overflow_in_the_last_operation_is_not_laid_to_the_loss(tmp_path):
    model = nn.Sequential(nn.Linear(2, 1))
    nn.init.constant_(model[0].weight, 1e30)
    error = stopped(model, tmp_path, [{"input": torch.full((1, 2), 1e30)}], loss=lambda output: output.square().sum())
    assert origin(error.finding) == ("0", "addmm")


def test_the_replay_uses_the_gradient_that_the_loss_sent(tmp_path):
    error = stopped(Net(), tmp_path, [batch(20.0)], loss=lambda output: output.sum() * 1e35)
    assert error.finding.cause.startswith("In the backward pass")
    assert attune.replay(Net(), error.path) == error.finding


def test_a_penalty_outside_the_model_is_reported_by_its_parameter(tmp_path):
    model = Net()
    error = stopped(model, tmp_path, [batch()], loss=lambda output: output.mean() + (model.last.bias * 0).sqrt().sum())
    assert error.finding is None
    assert "1 of the gradients: last.bias\nA replay of the step was finite" in str(error)


def test_state_carried_between_two_forwards(tmp_path):
    model = Net(width=3)
    model.last = nn.Identity()
    optimizer = sgd(model)
    with attune.NanWatch(model, optimizer, tmp_path):
        model(**batch(keep=0.0) | {"x": model(**batch())}).sum().backward()
        with pytest.raises(attune.NonFiniteGradientError) as caught:
            optimizer.step()
    assert origin(caught.value.finding) == ROOT


def test_two_backwards_through_one_forward(tmp_path):
    def loss(output):
        output.sum().backward(retain_graph=True)
        return output.mean()

    assert origin(stopped(Net(), tmp_path, [batch(keep=0.0)], loss).finding) == ROOT


def test_passes_that_the_loop_dropped_are_not_blamed(tmp_path):
    model = Net()
    optimizer = sgd(model)
    with attune.NanWatch(model, optimizer, tmp_path):
        model(**batch(100.0)).mean().backward()
        optimizer.zero_grad()
        model(**batch(100.0))
        with torch.no_grad():
            model(**batch(100.0))
        with pytest.raises(attune.NonFiniteGradientError) as caught:
            train(model, optimizer, [batch(keep=0.0)])
    assert origin(caught.value.finding) == ROOT


class Lottery(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.drop, self.norm = nn.Parameter(torch.ones(8, 8)), nn.Dropout(0.5), nn.BatchNorm1d(8)
        self.seen = []

    def forward(self, x):
        drawn = self.norm(self.drop(x @ self.weight)) * random.random() * np.random.rand()
        self.seen.append(drawn.detach())
        return (drawn * 0).sqrt()


@pytest.mark.parametrize("autocast", [False, True])
def test_the_replay_repeats_random_numbers_modes_and_autocast_and_restores_them(tmp_path, device, autocast):
    model = Lottery().to(device)
    model.norm.eval()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        error = stopped(model, tmp_path, [{"x": torch.randn(4, 8, device=device)}])

    def state():
        drawn = [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]]
        return drawn, [it.training for it in other.modules()], [x.tolist() for x in other.state_dict().values()]

    other = Lottery().to(device).eval().requires_grad_(False)
    other.weight.normal_()
    before = state()
    assert attune.replay(other, error.path) == error.finding
    assert state() == before
    assert (other.weight.requires_grad, other.weight.grad) == (False, None)
    assert [(x.dtype, x.tolist()) for x in (*model.seen[1:], *other.seen)] == [
        (torch.bfloat16 if autocast else torch.float32, model.seen[0].tolist())
    ] * 2


class RunningScale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x):
        scaled = x * self.running_var.rsqrt()
        self.running_var.lerp_(x.detach().var(0), 0.1)
        return scaled


@pytest.mark.parametrize("norm", [RunningScale])
def test_running_statistics_that_the_step_spoiled_are_not_blamed(tmp_path, device, norm):
    model = Net()
    model.drop = norm(4)
    error = stopped(model.to(device), tmp_path, [batch(device=device), batch(100.0, device)])
    assert not model.drop.running_var.isfinite().any()
    assert origin(error.finding) == origin(attune.replay(model, error.path)) == GATE


def test_the_diagnosis_leaves_running_statistics_alone(tmp_path):
    model = Lottery()
    stopped(model, tmp_path, [{"x": torch.randn(4, 8)}])
    assert model.norm.num_batches_tracked == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_and_tied_weights(tmp_path, device, reentrant):
    import peft

    def build():
        torch.manual_seed(0)
        model = llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)).to(device)

    batches = [{"input_ids": ids, "labels": ids} for ids in (tokens(bad, device) for bad in (False, True))]
    error = stopped(build(), tmp_path, batches, lambda output: output.loss, save_weights="trainable")
    assert origin(error.finding) == ("base_model.model.model.embed_tokens", "div")
    assert attune.replay(build(), error.path) == error.finding


@pytest.mark.parametrize("way", ["wrapper", "inside", "in place"])
def test_compiled_models(tmp_path, device, way):
    torch.compiler.reset()
    model, graphs = Net().to(device), []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": way == "wrapper"}
    if way == "in place":
        model.compile(**options)
    called = model if way == "in place" else torch.compile(model, **options)
    optimizer, batches = sgd(model), [batch(strength, device) for strength in (0.0, 0.0, 100.0)]
    watch = attune.NanWatch(model if way == "inside" else called, optimizer, tmp_path)
    with pytest.raises(attune.NonFiniteGradientError) as caught, watch:
        train(called, optimizer, batches)
    assert len(graphs) == 1
    assert origin(caught.value.finding) == GATE
    assert attune.replay(Net().to(device), caught.value.path) == caught.value.finding


@pytest.mark.parametrize("by_name", [False, True])
def test_an_optimizer_that_takes_a_closure(tmp_path, by_name):
    model = Net()
    optimizer, before = torch.optim.LBFGS(model.parameters()), copy_of(model.parameters())

    def closure():
        loss = model(**batch(100.0)).mean()
        loss.backward()
        return loss

    with pytest.raises(attune.NonFiniteGradientError) as caught, attune.NanWatch(model, optimizer, tmp_path):
        optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert origin(caught.value.finding) == GATE
    assert all(map(torch.equal, model.parameters(), before))


@pytest.mark.filterwarnings("ignore:The NaN watch checks")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_is_seen_and_huge_finite_ones_pass(tmp_path, device, dtype, value):
    model = nn.ParameterList(torch.zeros(size, dtype=dtype, device=device) for size in (0, 3, 1000))
    optimizer = sgd(model)
    for parameter in model:
        parameter.grad = torch.full_like(parameter, torch.finfo(dtype).max)
    with attune.NanWatch(model, optimizer, tmp_path):
        optimizer.step()
        model[2].grad[777] = value
        with pytest.raises(attune.NonFiniteGradientError, match="1 of the gradients: 2\n"):
            optimizer.step()


def test_sparse_gradients(tmp_path):
    model = nn.Embedding(4, 2, sparse=True)
    error = stopped(model, tmp_path, [{"input": torch.tensor([1])}], lambda output: output.sum() * torch.nan)
    assert origin(error.finding) == ("", "loss")


def test_a_gradient_too_large_to_keep_is_replayed_as_noise(tmp_path, device, monkeypatch):
    monkeypatch.setattr(recorder, "KEPT_GRADIENT_BYTES", 0)
    for fault, loss, expected in (({"keep": 0.0}, torch.mean, ROOT), ({}, lambda x: x.sum() / 0, ("", "loss"))):
        model = Net().to(device)
        error = stopped(model, tmp_path, [batch(device=device, **fault)], loss)
        assert origin(attune.replay(model, error.path)) == expected
        assert b'\\"gradients\\": {}' in error.path.read_bytes()


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


class Nested(Net):
    def forward(self, pair, options):
        assert pair.left.x is options["same"][0]
        assert (options[3], options["text"]) == ((None, 1.5), "é\n")
        return Pair([super().forward(pair.left.x, pair.right)], None)


def test_nested_inputs_and_outputs(tmp_path):
    x, strength = batch(100.0).values()
    options = {"same": [x], 3: (None, np.float32(1.5)), "text": "é\n"}
    inputs = {"pair": Pair(transformers.BatchEncoding({"x": x}), strength), "options": options}
    error = stopped(Nested(), tmp_path, [inputs], lambda output: output.left[0].mean())
    assert origin(attune.replay(Nested(), error.path)) == GATE


class Opaque(Net):
    def forward(self, x, strength, extra):
        return super().forward(x, strength)


def test_an_input_that_cannot_be_saved_warns_early_and_still_stops(tmp_path):
    batches = [batch(strength, extra=transformers.DynamicCache()) for strength in (0.0, 0.0, 100.0)]
    with pytest.warns(UserWarning, match="given a DynamicCache, which cannot be saved") as warned:
        error = stopped(Opaque(), tmp_path, batches)
    assert (len(warned), error.step, error.path) == (1, 3, None)
    assert "first.weight" in str(error)
    assert "DynamicCache" in str(error)


def test_a_loop_that_goes_around_the_hooks_warns_early_and_still_stops(tmp_path):
    model = Net()
    optimizer = sgd(model)
    with attune.NanWatch(model, optimizer, tmp_path):
        with pytest.warns(UserWarning, match="call it, not its `forward`"):
            train(model.forward, optimizer, [batch()])
        with pytest.raises(attune.NonFiniteGradientError):
            train(model.forward, optimizer, [batch(100.0)])


def test_the_step_is_saved_although_the_diagnosis_fails(tmp_path, monkeypatch):
    def out_of_memory(model, step):
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(replaying, "first_non_finite", out_of_memory)
        error = stopped(Net(), tmp_path, [batch(100.0)])
    assert "OutOfMemoryError: no room" in str(error)
    assert origin(attune.replay(Net(), error.path)) == GATE


def test_a_loop_may_skip_the_batch_and_go_on(tmp_path):
    model = Net()
    optimizer, steps = sgd(model), []
    with attune.NanWatch(model, optimizer, tmp_path):
        for inputs in (batch(100.0), batch(), batch(keep=0.0)):
            try:
                train(model, optimizer, [inputs])
            except attune.NonFiniteGradientError as error:
                steps.append((error.step, origin(error.finding), origin(attune.replay(model, error.path))))
                optimizer.zero_grad()
    assert steps == [(1, GATE, GATE), (3, ROOT, ROOT)]


def test_copies_of_a_watched_model_are_not_watched(tmp_path):
    model = Net()
    optimizer = sgd(model)
    with attune.NanWatch(model, optimizer, tmp_path):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin(**batch()).grad_fn.name() == "AddmmBackward0"


def test_bad_arguments(tmp_path):
    model = Net()
    with pytest.raises(TypeError, match="not a SGD and a Net"):
        attune.NanWatch(sgd(model), model)
    with pytest.raises(ValueError, match="save_weights must be"):
        attune.NanWatch(model, sgd(model), save_weights=True)
    with attune.NanWatch(model, sgd(model), tmp_path) as watch, pytest.raises(RuntimeError, match="already"):
        watch.__enter__()
    with pytest.raises(TypeError, match="a model and then a path"):
        attune.replay("file", model)
