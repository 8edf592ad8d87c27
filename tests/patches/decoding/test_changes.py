"""A kept recording must never outlive what it froze."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from transformers import GenerationMixin
from transformers.models.llama import modeling_llama

from optimum import attune
from optimum.attune.patches.decoding import session
from optimum.attune.patches.state import STATE
from optimum.attune.runtime import graph_cache
from tests.patches.intruders import SquashedLinears, wrap
from tests.patches.tiny import tiny_model

from .pairs import NEW, assert_generates_alike, assert_same, assert_same_cache, generated, kept, pair, prompt


def train_a_step(model):
    inputs = prompt(model, None)
    model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.eval().zero_grad()


def replace_data(model):
    weight = model.model.layers[0].mlp.down_proj.weight
    weight.data = weight.data * 2


def load_by_assignment(model):
    model.load_state_dict({name: x * 1.1 for name, x in model.state_dict().items()}, assign=True)


def move_away_and_back(model):
    device, old = model.device, [p.data for p in model.parameters()]
    model.to("cpu", torch.float64).to(device, torch.float32)
    for tensor in old:
        tensor.fill_(torch.nan)


CHANGES = {
    "data": replace_data,
    "assigned": load_by_assignment,
    "moved": move_away_and_back,
    "cast": lambda model: model.double(),
    "scalar": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 2),
    "module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "train": lambda model: model.train(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_recorded_again(name, device, counts):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    CHANGES[name](ordinary), CHANGES[name](replayed)
    assert_generates_alike(ordinary, replayed)
    assert (counts.captures, len(kept(replayed))) == (2, 1)


def test_a_changed_config_is_recorded_again(device, counts):
    ordinary, replayed = pair("gemma2", device)
    generated(replayed)
    ordinary.config.final_logit_softcapping = replayed.config.final_logit_softcapping = 0.5
    assert_generates_alike(ordinary, replayed)
    assert counts.captures == 2


def test_a_stale_recording_would_be_noticed(device, monkeypatch):
    monkeypatch.setattr(session, "fingerprint", lambda model, device: [])
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    CHANGES["scalar"](ordinary), CHANGES["scalar"](replayed)
    with pytest.raises(AssertionError):
        assert_generates_alike(ordinary, replayed)


@pytest.mark.parametrize("family", ["llama", "gemma", "rwkv4", "rwkv6"])
def test_training_between_calls_needs_no_new_recording(family, device, counts):
    ordinary, replayed = pair(family, device)
    before = generated(replayed)
    train_a_step(ordinary)
    replayed.load_state_dict(ordinary.state_dict())
    after, _ = assert_generates_alike(ordinary, replayed)
    assert not torch.allclose(after.logits[-1], before.logits[-1])
    assert counts.captures == 1


def test_a_model_set_up_for_training_is_replayed(device, counts):
    ordinary, replayed = pair("llama", device)
    replayed.gradient_checkpointing_enable()
    replayed(**prompt(replayed), output_hidden_states=True)  # This leaves hooks behind, as checkpointing does.
    assert_generates_alike(ordinary, replayed)
    assert counts.replays == NEW - 2


def test_a_trainer_that_switches_checkpointing_for_each_rollout_keeps_its_recording(device, counts):
    _, replayed = pair("llama", device)
    for _ in range(3):
        replayed.gradient_checkpointing_enable()
        train_a_step(replayed)
        replayed.gradient_checkpointing_disable()
        generated(replayed.train())
    assert counts.captures == 1


def test_autocast_follows_the_weights(device, counts):
    ordinary, replayed = pair("llama", device)
    ordinary = copy.deepcopy(replayed)
    attune.patch(ordinary, graph_decoding=False)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)]}  # Rounding must not choose other tokens.
    generated(replayed)
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16):
            assert_same(generated(replayed, **forced), generated(ordinary, **forced), tolerance=2e-2)
        for model in (ordinary, replayed):
            model.lm_head.weight.data.neg_()
    assert counts.captures == 2


def test_accelerates_mixed_precision_is_replayed(device, counts, request):
    accelerate = pytest.importorskip("accelerate")
    ordinary, replayed = pair("llama", device)
    request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
    exact = accelerate.utils.AutocastKwargs(enabled=False)
    accelerate.Accelerator(mixed_precision="bf16", kwargs_handlers=[exact]).prepare_model(replayed, False)
    assert "_original_forward" in vars(replayed)
    assert_generates_alike(ordinary, replayed)
    assert counts.replays == NEW - 2


@pytest.mark.parametrize("block", [torch.inference_mode, lambda: attune.use_backend("reference")], ids=["mode", "name"])
def test_a_recording_is_not_used_outside_its_block(block, device, counts):
    ordinary, replayed = pair("llama", device)
    with block():
        assert_generates_alike(ordinary, replayed)
    assert_generates_alike(ordinary, replayed)
    assert (counts.captures, counts.replays) == (2, 2 * NEW - 4)


def test_adapters_added_switched_disabled_and_merged(device, counts):
    peft = pytest.importorskip("peft")
    models = pair("llama", device)
    generated(models[1])
    wrapped = []
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        wrapped.append(peft.get_peft_model(model, config))
        wrapped[-1].add_adapter("other", copy.deepcopy(config))
    assert_generates_alike(*wrapped)
    for model in wrapped:
        model.set_adapter("other")
    assert_generates_alike(*wrapped)
    with wrapped[0].disable_adapter(), wrapped[1].disable_adapter():
        assert_generates_alike(*wrapped)
    for model in wrapped:
        model.merge_adapter()
    assert_generates_alike(*wrapped)
    assert (counts.captures, counts.replays) == (5, 5 * (NEW - 2))


class Counting(nn.Module):
    def __init__(self, inner, calls):
        super().__init__()
        self.inner, self.calls = inner, calls

    def forward(self, x):
        self.calls.append(1)
        return self.inner(x)


@pytest.mark.parametrize("kind", ["hook", "global hook", "module", "forward"])
def test_the_callers_code_runs_for_every_token(kind, device, counts, request):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    calls, head = [], replayed.model.layers[0].mlp.up_proj
    if kind == "hook":
        head.register_forward_hook(lambda *_: calls.append(1))
    elif kind == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda it, *_: calls.append(1) if it is head else None)
        request.addfinalizer(hook.remove)
    elif kind == "module":
        replayed.model.layers[0].mlp.up_proj = Counting(head, calls)
    else:
        head.forward = lambda x: calls.append(1) or nn.Linear.forward(head, x)
    assert_generates_alike(ordinary, replayed)
    assert (len(calls), counts.captures, kept(replayed)) == (NEW, 1, [])


@pytest.mark.parametrize("kind", ["wrapper", "wrapper before the patch", "hook"])
def test_code_around_the_decoder_runs_for_every_token_and_the_step_is_replayed(kind, device, counts):
    ordinary, replayed = pair("llama", device)
    calls = []
    if kind == "wrapper before the patch":
        attune.unpatch(replayed)
    if kind == "hook":
        replayed.lm_head.register_forward_pre_hook(lambda _, args: calls.append(args[0]))
    else:
        inner = replayed.forward
        replayed.forward = functools.wraps(inner)(lambda **inputs: calls.append(1) or inner(**inputs))
    attune.patch(replayed)
    actual, _ = assert_generates_alike(ordinary, replayed)
    assert (len(calls), counts.replays) == (NEW, NEW - 2)
    if kind == "hook":  # What it has kept was not overwritten.
        torch.testing.assert_close(ordinary.lm_head(calls[-2])[:, -1], actual.logits[-2])


PLACES = {
    "a part's class": lambda model: (modeling_llama.LlamaMLP, "forward"),
    "the model's file": lambda model: (modeling_llama, "rotate_half"),
    "the inputs": lambda model: (type(model), "prepare_inputs_for_generation"),
    "their update": lambda model: (model, "_update_model_kwargs_for_generation"),
    "every loop": lambda model: (GenerationMixin, "_sample"),
    "the class's loop": lambda model: (type(model), "_sample"),
    "a mode": None,
}


@pytest.mark.parametrize("place", PLACES)
def test_code_outside_the_modules_is_not_replayed_or_passed_over(place, device, counts, monkeypatch):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    calls = []
    if PLACES[place]:
        wrap(monkeypatch, *PLACES[place](replayed), lambda result: calls.append(1) or result)
    with contextlib.nullcontext() if PLACES[place] else SquashedLinears():
        actual = generated(replayed)
        assert calls or not PLACES[place]
        assert_same(actual, generated(ordinary))
    assert (counts.captures, counts.replays) == (1, NEW - 2)


def test_few_recordings_are_kept(device, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_KEPT", 2)
    _, replayed = pair("llama", device)
    for rows in (1, 2, 3):
        generated(replayed, prompt(replayed, rows=rows))
    assert [len(it.hidden) for it in kept(replayed)] == [2, 3]
    monkeypatch.setattr(graph_cache, "KEPT_SHARE", 0)
    monkeypatch.setattr(graph_cache, "KEPT_BYTES", kept(replayed)[1].bytes)
    generated(replayed, prompt(replayed, rows=1))
    assert [len(it.hidden) for it in kept(replayed)] == [1]


@pytest.mark.parametrize("family", ["qwen2", "gsa"])
def test_a_large_recording_is_freed_when_the_call_ends(family, device, monkeypatch):
    monkeypatch.setattr(graph_cache, "KEPT_SHARE", 0)
    monkeypatch.setattr(graph_cache, "KEPT_BYTES", 100)
    alive, warm_up = [], graph_cache.Recording.warm_up
    monkeypatch.setattr(
        graph_cache.Recording, "warm_up", lambda it, *args: alive.append(weakref.ref(it)) or warm_up(it, *args)
    )
    assert_same_cache(*assert_generates_alike(*pair(family, device)))
    assert [it() for it in alive] == [None]


def test_switching_off_frees_the_recordings_and_is_remembered(device, counts):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    recording = weakref.ref(kept(replayed)[0])
    attune.patch(replayed, graph_decoding=False)
    assert recording() is None
    attune.patch(replayed)
    assert_generates_alike(ordinary, replayed)
    assert counts.captures == 1
    attune.patch(replayed, graph_decoding=True)
    assert_generates_alike(ordinary, replayed)
    assert counts.captures == 2
    attune.unpatch(replayed)
    assert not {"generate", STATE} & set(vars(replayed))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"]
)
def test_a_copy_records_its_own_weights(duplicate, device, counts):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    twin = duplicate(replayed)
    replayed.lm_head.weight.data.zero_()
    assert_generates_alike(ordinary, twin)
    assert counts.captures == 2


@pytest.mark.gpu
def test_recording_again_and_again_holds_no_more_memory(device, counts):
    ordinary, replayed = pair("llama", device)
    reserved = []
    for _ in range(8):
        attune.patch(replayed, graph_decoding=False)
        attune.patch(replayed, graph_decoding=True)
        generated(replayed)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]
    torch._C._cuda_clearCublasWorkspaces()  # As torch.compile does.
    gc.collect()
    torch.cuda.empty_cache()
    assert_generates_alike(ordinary, replayed)
    assert counts.captures == 8


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 3])
def test_weights_of_4_bits_with_adapters_are_replayed(rows, device, counts, tmp_path):
    peft, _ = map(pytest.importorskip, ("peft", "bitsandbytes"))
    tiny_model("llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    options = {"device_map": {"": device}, "dtype": torch.float32}
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bits, **options)
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(base, adapters).eval())
    attune.patch(models[1])
    assert_generates_alike(*models, prompt(models[0], rows=rows))
    assert counts.replays == NEW - 2
