"""The layers' passes as graphs, against stock."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

from optimum import attune
from optimum.attune.patches.padding import forward, recorded, recorded_batch
from optimum.attune.patches.state import state_of
from optimum.attune.runtime import graphs, stack_store
from tests.patches.decoding.pairs import assert_generates_alike
from tests.patches.decoding.simulated import counted_graphs
from tests.patches.tiny import VOCABULARY, gradients, relative_error, stock_and_patched, tiny_model

EARLY = stack_store.ORDINARY_CALLS


@pytest.fixture(autouse=True)
def counts(device):
    with counted_graphs(device, trains=True) as counted:
        yield counted


def batch(model, seed, rows=3, length=20, common=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    ids[:, :common] = ids[0, :common]
    mask = torch.arange(length) < torch.randint(common + 2, length + 1, (rows, 1), generator=generator)
    tensors = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return {name: it.to(model.device) for name, it in tensors.items()}


def pair(family, device, **fields):
    return [it.train() for it in stock_and_patched(family, device, **fields)]


def assert_steps_alike(models, loss_of, seeds=range(EARLY + 2)):
    for seed in seeds:
        theirs, ours = (loss_of(model, seed) for model in models)
        assert relative_error(ours, theirs) < 1e-4
        assert relative_error(gradients(models[1], ours), gradients(models[0], theirs)) < 1e-4


def plain_loss(model, seed):
    return model(**batch(model, seed)).loss


def path(model):
    return attune.stats(model).paths["graphs"]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "bert", "modernbert"])
def test_new_lengths_replay_one_recording(family, device, counts):
    models = pair(family, device)
    assert_steps_alike(models, plain_loss, range(EARLY + 3))
    assert (path(models[1]).taken, counts.captures) == (3, 2)
    assert attune.stats(models[1]).paths["attention"].taken == 2 * (EARLY + 3)


def test_a_recorded_model_is_examined_before_the_wait_for_the_device(device, monkeypatch):
    models, order = pair("llama", device), []
    assert_steps_alike(models, plain_loss)
    for module, name in ((recorded, "fingerprint"), (forward, "read")):
        spy = mock.Mock(
            wraps=getattr(module, name), side_effect=lambda *_, name=name: order.append(name) or mock.DEFAULT
        )
        monkeypatch.setattr(module, name, spy)
    assert_steps_alike(models, plain_loss, [0])
    assert order == ["fingerprint", "read"]


@pytest.mark.parametrize(
    ("most_work", "hidden", "packed"), [(2**37, [0, 1, 9, 0], [1, 1, 1, 1]), (0, [0, 1, 9, 0], [0, 1, 1, 1])]
)
def test_training_keeps_to_one_layout_of_attention(most_work, hidden, packed, device, monkeypatch):
    """A model that is too large to replay leaves batches whole until one has padding."""
    monkeypatch.setattr(recorded, "MOST_WORK", most_work)
    monkeypatch.setattr(forward, "run_packed", spy := mock.Mock(wraps=forward.run_packed))
    stock = tiny_model("llama").to(device).train()
    attune.patch(model := copy.deepcopy(stock))

    def loss_of(model, count):
        ids = torch.arange(3, 43, device=device).view(2, 20)
        mask = torch.arange(20, device=device) < torch.tensor([[20], [20 - count]], device=device)
        return model(ids, mask, labels=ids.masked_fill(~mask, -100), use_cache=False).loss

    for count, is_packed in zip(hidden, packed, strict=True):
        spy.reset_mock()
        assert_steps_alike((stock, model), loss_of, [count])
        assert spy.call_count == is_packed


@pytest.mark.gpu
def test_no_kernel_is_compiled_after_the_first_step(device, monkeypatch):
    import triton

    model, compiled = pair("bert", device, hidden_size=96, intermediate_size=208)[1], []
    plain_loss(model, 0).backward()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["repr"]))
    for rows in (3, 5, 4, 150, 40):
        model(**batch(model, rows, rows)).loss.backward()
    assert (path(model).taken, compiled) == (4, [])


def test_riders_whose_embedding_is_zero_do_not_fail_the_check(device):
    """Each norm of zeros multiplies a gradient by a thousand."""
    models = pair("llama", device, num_hidden_layers=12)
    for model in models:
        model.get_input_embeddings().weight.data[0] = 0
    assert_steps_alike(models, plain_loss, range(EARLY + 1))
    assert path(models[1]).taken == 1


def test_prompts_are_replayed_before_a_replayed_decoding(device):
    stock, model = stock_and_patched("llama", device)
    for seed in range(EARLY + 2):
        inputs = {name: it.flip(1) for name, it in batch(model, seed).items() if name != "labels"}
        assert_generates_alike(stock, model, inputs)
    assert path(model).taken == 2


def test_sizes_share_a_lane_and_a_larger_one_begins_anew(device, counts):
    models, rows = pair("llama", device), [6, 6, 6, 2, 2, 6, 14, 2, 14]
    assert_steps_alike(models, lambda model, at: model(**batch(model, 0, rows[at])).loss, range(len(rows)))
    (lane,) = state_of(models[1].model).caches[recorded.STACKS].variants[0].lanes
    assert (len(lane.recordings), counts.captures, path(models[1]).taken) == (2, 8, 7)


@pytest.mark.parametrize("repeats", [0, 500])
def test_a_larger_size_serves_until_its_riders_add_up(repeats):
    def sizes(tokens):
        return stack_store.Sizes(tokens, tokens + repeats, 32)

    variant = stack_store.Variant(None)
    variant.lanes = [stack_store.Lane(1200, torch.device("cpu"))]
    found = [variant.sizes_for(sizes(it), repeats).tokens for it in (1200, 1000, 1000, 1000, 1000, 1100, 900)]
    assert found == [1200, 1200, 1200, 1000, 1000, 1200, 1000]
    assert [variant.sizes_for(sizes(800), repeats).tokens for _ in range(4)] == [1000, 1000, 1000, 800]
    assert variant.sizes_for(other := stack_store.Sizes(900, 1800, 32), repeats + 1) == other


@pytest.mark.parametrize("are_on", [True, False])
def test_only_adapters_that_are_on_have_their_limit(are_on, device, monkeypatch):
    """A recording of a large model's reference pass holds much memory, and saves no time."""
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(recorded, "MOST_WORK", 0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(tiny_model("llama").to(device), config)
    attune.patch(model := copy.deepcopy(stock))
    for seed in range(EARLY + 2):
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for it in () if are_on else (stock, model):
                stack.enter_context(it.disable_adapter())
            assert relative_error(plain_loss(model, seed), plain_loss(stock, seed)) < 1e-4
    assert path(model).taken == 2 * are_on


def test_a_gradient_that_is_differentiated_again_is_stocks(device):
    """The reference has second derivatives."""
    models = pair("llama", device, attn_implementation="eager")
    attune.patch(models[1], "reference", fuse_layers=False)

    def with_penalty(model, seed):
        weight, loss = model.model.layers[0].mlp.up_proj.weight, plain_loss(model, seed)
        return loss + 100 * torch.autograd.grad(loss, weight, create_graph=True)[0].square().sum()

    assert_steps_alike(models, with_penalty)
    assert path(models[1]).taken == 2


@pytest.mark.parametrize("kind", ["no mask", "shared prefixes", "documents", "left padding"])
def test_other_batches(kind, device):
    def loss_of(model, seed):
        inputs = batch(model, seed, common=12 * (kind == "shared prefixes"))
        if kind == "left padding":
            inputs = {name: it.flip(1) for name, it in inputs.items()}
        elif kind != "shared prefixes":
            inputs = {"input_ids": inputs["input_ids"] + 1, "labels": inputs["input_ids"], "use_cache": False}
        if kind == "documents":
            inputs["position_ids"] = torch.arange(20, device=device)[None] % (7 + seed)
        return model(**inputs).loss

    models = pair("llama", device)
    assert_steps_alike(models, loss_of)
    assert path(models[1]).taken == 2
    assert attune.stats(models[1]).paths["prefixes"].taken == EARLY + 2 or kind != "shared prefixes"


@pytest.mark.parametrize(("forwards", "replayed"), [(2, 6), (3, 7)])
def test_several_forwards_before_one_backward(forwards, replayed, device):
    models = pair("llama", device)
    assert_steps_alike(models, lambda model, seed: sum(plain_loss(model, seed + 9 * it) for it in range(forwards)))
    assert path(models[1]).taken == replayed


def test_accumulation_evaluation_an_optimizer_and_kept_outputs(device):
    results = []
    for model in pair("llama", device):
        optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(4):
            for part in range(2):
                inputs = batch(model, 2 * step + part)
                output = model.train()(**inputs)
                with torch.no_grad():
                    kept += [model.eval()(**batch(model, 50 + step)).loss]
                model.train()
                output.loss.backward()
                kept += [
                    output.loss,
                    output.logits[inputs["attention_mask"] > 0],
                    output.past_key_values.layers[1].keys[:, :, :2],
                ]
            kept.append(model.model.norm.weight.grad)
            optimizer.step()
            optimizer.zero_grad()
        results.append(kept)
    assert max(map(relative_error, results[1], results[0])) < 1e-4
    assert path(model).taken == 2 * (8 - EARLY)


@pytest.mark.parametrize("kind", ["twice", "cache"])
def test_a_backward_pass_that_no_graph_has_runs_the_ordinary_path(kind, device):
    def loss_of(model, seed):
        output = model(**batch(model, seed))
        if kind == "cache":
            return output.loss + output.past_key_values.layers[0].keys[:, :, 0].square().sum()
        output.loss.backward(retain_graph=True)
        plain_loss(model, 77)  # It takes over the lane.
        return output.loss

    models = pair("llama", device)
    assert_steps_alike(models, loss_of)
    assert path(models[1]).taken >= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_and_a_reference_pass(reentrant, device):
    peft = pytest.importorskip("peft")
    models = []
    for model in pair("llama", device):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))

    def loss_of(model, seed):
        loss = plain_loss(model, seed)
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch(model, seed), use_cache=False).loss
        return loss * reference

    assert_steps_alike(models, loss_of)
    assert path(models[1]).taken == 4


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_dropout_is_drawn_anew_and_backward_uses_the_same(checkpoints, device):
    _, model = pair("bert", device, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.2)
    if checkpoints:
        model.gradient_checkpointing_enable()
    losses = [plain_loss(model, 0).item() for _ in range(EARLY + 2)]
    assert len(set(losses)) == len(losses)
    found = []
    for runs_again in (False, True):
        torch.manual_seed(5)
        loss = plain_loss(model, 0)
        torch.rand(3, device=device)
        if runs_again:
            loss.backward(retain_graph=True)
        found.append(gradients(model, loss))
    assert relative_error(*found) < 1e-4
    assert path(model).taken == 4


def test_dropout_does_not_depend_on_earlier_calls(device):
    """As in a resumed run. On a CPU, attention's masks also follow the riders' bounds."""
    rates = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.2 * (device.type == "cuda")}
    fresh, used = (pair("bert", device, **rates)[1] for _ in range(2))
    for seed in range(EARLY + 1):
        used(**batch(used, seed, rows=9)).loss.backward()
    found = []
    for model in (fresh, used):
        torch.manual_seed(5)
        found.append(torch.cat([gradients(model, model(**batch(model, it, rows=6)).loss) for it in range(EARLY)]))
    assert relative_error(*found) < 1e-4
    assert (path(fresh).taken, path(used).taken) == (0, EARLY + 1)


def test_autocast_follows_the_weights(device):
    _, model = pair("llama", device)
    attune.patch(ordinary := copy.deepcopy(model), graph_layers=False, skip_padding=True)
    for seed in range(EARLY + 2):
        found = []
        for it in (model, ordinary):
            with torch.autocast(device.type, torch.bfloat16):
                loss = it(**batch(it, seed), use_cache=False).loss
            found.append(gradients(it, loss))
            it.model.layers[0].mlp.up_proj.weight.data.neg_()
        assert relative_error(*found) < 2e-2
    assert path(model).taken == 2


def test_hooks_on_parameters_run_once_a_step_and_an_edit_in_between_is_refused(device):
    _, model = pair("llama", device)
    calls, weight = [], model.model.layers[0].mlp.up_proj.weight
    weight.register_hook(lambda _: calls.append("gradient"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    for seed in range(EARLY + 2):
        plain_loss(model, seed).backward()
    assert (calls, path(model).taken) == (["gradient", "accumulated"] * (EARLY + 2), 2)
    loss = plain_loss(model, 0)
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("skips", [None, True])
@torch.inference_mode()
def test_an_encoders_inference(skips, device, monkeypatch):
    monkeypatch.setattr(recorded_batch, "MOST_WORK", 0)
    stock, model = (it.bert for it in stock_and_patched("bert", device))
    attune.patch(model, skip_padding=skips)
    for seed in range(EARLY + 2):
        inputs = batch(model, seed)
        is_read = (inputs.pop("labels") >= 0) | (not skips)
        assert relative_error(model(**inputs)[0][is_read], stock(**inputs)[0][is_read]) < 1e-4
    assert path(model).taken == 2


@pytest.mark.parametrize(("family", "skips"), [("bert", None), ("bert", True), ("roberta", None), ("modernbert", None)])
@torch.no_grad()
def test_a_small_encoder_replays_its_whole_batch_without_a_read(family, skips, device, counts):
    stock = tiny_model(family).base_model.to(device)
    stock = type(stock)(stock.config).eval().to(device)  # with a pooler, if it can have one
    attune.patch(model := copy.deepcopy(stock), skip_padding=skips)
    kept = []
    for seed, (rows, length) in enumerate([(3, 20)] * EARLY + [(6, 20), (5, 19), (6, 17), (2, 9)]):
        inputs = {name: it.flip(1) if seed % 2 else it for name, it in batch(model, seed, rows, length).items()}
        del inputs["labels"]
        with mock.patch.object(forward, "read", side_effect=forward.read) as read:
            kept.append((model(**inputs, return_dict=False), stock(**inputs, return_dict=False), inputs))
        assert read.call_count == (seed < EARLY)
    for ours, (hidden, *pooled), inputs in kept:
        is_skipped = (inputs["attention_mask"] == 0).index_fill(1, torch.tensor(0, device=device), False) & bool(skips)
        torch.testing.assert_close(ours, (hidden.masked_fill(is_skipped[..., None], 0), *pooled), rtol=0, atol=2e-5)
    assert (path(model).taken, counts.captures) == (4, 2)


@pytest.mark.parametrize("edit", ["hook", "adapter", "mode"])
def test_a_small_encoder_follows_its_embedding_and_its_mode(edit, device):
    peft = pytest.importorskip("peft")
    models, config = [], peft.LoraConfig(target_modules=["word_embeddings"], init_lora_weights=False)
    for model in stock_and_patched("bert", device):
        torch.manual_seed(0)
        models.append(peft.inject_adapter_in_model(config, model.bert).eval())
        model.config.pad_token_id = -1
    inputs = {name: it for name, it in batch(model, 0, length=19).items() if name != "labels"}
    modes = [torch.no_grad, torch.inference_mode, lambda: torch.autocast(device.type)][: 3 if edit == "mode" else 1]
    for turn in range(EARLY + 2):
        for model in models if turn > EARLY and edit != "mode" else ():
            table = model.embeddings.word_embeddings
            table.set_scale("default", 3) if edit == "adapter" else table.register_forward_hook(lambda *it: it[2] * 2)
        for mode in modes:
            with torch.no_grad(), mode():
                theirs, ours = (model(**inputs)[0] for model in models)
                assert relative_error(ours, theirs) < (0.05 if torch.is_autocast_enabled(device.type) else 1e-4)
    assert path(models[1]).taken == (6 if edit == "mode" else 1)


EDITS = {
    "attribute": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "data": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.data * 2),
    "frozen": lambda model: model.model.layers[0].requires_grad_(False),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out * 2),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed(edit, device):
    models = pair("llama", device)
    assert_steps_alike(models, plain_loss, range(EARLY + 1))
    for model in models:
        EDITS[edit](model)
    assert_steps_alike(models, plain_loss, range(EARLY + 1))
    assert path(models[1]).taken == (1 if edit == "hook" else 2)


FAULTS = {
    "could not be recorded": (graphs, "_record", mock.Mock(side_effect=torch.OutOfMemoryError)),
    "does not give": (graphs, "lent", torch.zeros_like),
    "too much of the device's memory": (stack_store, "_fits", lambda *unused: False),
    "enough work": (recorded, "MOST_WORK", 1),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_on_any_doubt_the_ordinary_path_runs(reason, device, monkeypatch):
    monkeypatch.setattr(*FAULTS[reason])
    models = pair("llama", device)
    assert_steps_alike(models, plain_loss)
    assert path(models[1]).taken == 0
    assert any(reason in it for it in path(models[1]).not_taken)


@pytest.mark.parametrize("way", ["switch", "del"])
def test_the_memory_is_freed_at_once(way, device):
    _, model = pair("llama", device)
    for seed in range(EARLY + 1):
        plain_loss(model, seed).backward()
    lane = weakref.ref(state_of(model.model).caches[recorded.STACKS].variants[0].lanes[0])
    gc.collect()
    gc.disable()
    try:
        model = attune.patch(model, graph_layers=False) and model if way == "switch" else None
        assert lane() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str)
def test_ddps_hooks_reduce_what_a_replay_gives(options, device, tmp_path):
    def halve(state, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer().div_(2))
        return done

    def two_steps(model, seed):
        with model.no_sync():
            model(**batch(model.module, seed)).loss.backward()
        model(**batch(model.module, seed + 10)).loss.backward()
        found = torch.cat([it.grad.flatten() for it in model.parameters()])
        model.zero_grad()
        return found

    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        models = [torch.nn.parallel.DistributedDataParallel(it, **options) for it in pair("llama", device)]
        for model in models:
            model.register_comm_hook(None, halve)
        for seed in range(3):
            assert relative_error(two_steps(models[1], seed), two_steps(models[0], seed)) < 1e-4
    finally:
        torch.distributed.destroy_process_group()
    assert path(models[1].module).taken == 6 - EARLY
