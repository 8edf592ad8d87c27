"""A patched model against the stock one, in every way that a model is used."""

import copy
import functools

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from optimum import attune
from optimum.attune.patches.attention import forward
from tests.patches.spies import attention_calls, host_reads_and_copies
from tests.patches.tiny import (
    LENGTH,
    assert_matches,
    batch_for,
    gradients,
    loss_of,
    real_outputs,
    relative_error,
    stock_and_patched,
    tiny_model,
)

SERVED = {
    "llama": "grouped heads",
    "gpt2": "fused projections",
    "mistral": "a window",
    "gemma2": "a soft cap and two kinds of layer",
    "gpt_oss": "sinks",
    "deepseek_v3": "values narrower than keys",
    "deepseek_v32": "sparse indices",
    "llama4_text": "chunks",
    "bert": "bidirectional",
    "modernbert": "a window both ways",
    "t5": "a learned bias",
    "bart": "cross-attention",
    "pegasus_x": "eager only, with an attention of its own beside it",
    "nllb-moe": "eager only",
    "gemma3": "a composite config",
}
NOT_SERVED = ["bloom", "xglm", "mpt", "gpt_neo", "deberta-v2"]
POSITIONS = [[0, 1, 2, 3, 4, 5, 0, 1, 2, 0, 1], [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9], list(range(LENGTH))]


def attention_entries(model):
    return [entry for entry in attune.patch(model).entries if entry.patch == "attention"]


def generated(model, padding="left", **options):
    batch = batch_for(model, padding)
    batch.pop("decoder_input_ids", None)
    options.update(max_new_tokens=5, min_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    output = model.generate(**batch, do_sample=False, disable_compile=True, **options)
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("model_type", SERVED)
def test_a_served_model_matches_stock(model_type, device):
    stock, patched = stock_and_patched(model_type, device)
    by_name = tiny_model(model_type, "attune").to(device)
    assert any(entry.applied for entry in attention_entries(patched))
    for model, padding in [(patched, "left"), (patched, "right"), (patched, None), (by_name, "left"), (by_name, None)]:
        with attention_calls() as calls:
            assert_matches(model, stock, batch_for(stock, padding))
        assert calls


def test_a_model_that_builds_on_its_mask_matches_eager(device):
    stock, patched = stock_and_patched("doge", device, "eager")
    for padding in ("right", None):
        assert_matches(patched, stock, batch_for(stock, padding))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", ["ones", "right"])
def test_a_layer_that_contradicts_its_mask_does_as_on_stock(implementation, padding, device):
    stock, patched = stock_and_patched("gemma", device, implementation, use_bidirectional_attention=True)
    assert_matches(patched, stock, batch_for(stock, padding))


def test_one_sink_per_query(device):
    q, k, v, bias = (torch.randn(2, 4, 8, 8, device=device) for _ in range(4))
    sinks = torch.randn(2, 4, 8, 1, device=device)
    weights = torch.cat([q @ k.mT + bias, sinks], dim=-1).softmax(dim=-1)[..., :-1]
    out, _ = ALL_ATTENTION_FUNCTIONS["attune"](
        torch.nn.Module(), q, k, v, None, scaling=1.0, position_bias=bias, sinks=sinks
    )
    assert relative_error(out, (weights @ v).transpose(1, 2)) < 1e-4


@pytest.mark.parametrize("model_type", NOT_SERVED)
def test_any_other_model_keeps_its_attention_to_the_bit(model_type):
    stock, patched = stock_and_patched(model_type, "cpu")
    entries = attention_entries(patched)
    assert len(entries) == 2
    assert all(not entry.applied and "attention interface" in entry.detail for entry in entries)
    assert patched.config._attn_implementation == "eager"
    for model in (patched, tiny_model(model_type, "attune")):
        for padding in ("left", "right", None):
            batch = batch_for(stock, padding)
            assert torch.equal(real_outputs(model, batch), real_outputs(stock, batch))


@pytest.mark.parametrize(
    ("model_type", "padding", "causal", "window"),
    [
        ("llama", "left", True, None),
        ("llama", "ones", True, None),
        ("mistral", "right", True, 4),
        ("bert", "right", False, None),
    ],
)
def test_masks_arrive_as_structure(model_type, padding, causal, window, device):
    _, model = stock_and_patched(model_type, device)
    batch = batch_for(model, padding)
    with attention_calls() as calls:
        model(**batch)
    assert len(calls) == 2
    for call in calls:
        assert (call["causal"], call["window"], call["bias"]) == (causal, window, None)
        if padding == "ones":
            assert call["key_mask"] is None
        else:
            assert torch.equal(call["key_mask"], batch["attention_mask"].bool())


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_one_host_read_in_a_prefill_and_none_in_a_decode_step(model_type, device, monkeypatch):
    monkeypatch.setattr(forward, "attention", lambda q, k, v, **options: q)  # What a backend reads is not counted here.
    _, model = stock_and_patched(model_type, device)
    batch = batch_for(model)
    with host_reads_and_copies() as prefill:
        cache = model(**batch).past_key_values
    longer = torch.nn.functional.pad(batch["attention_mask"], (0, 1), value=1)
    with host_reads_and_copies() as decode:
        model(batch["input_ids"][:, -1:], attention_mask=longer, past_key_values=cache)
    assert (prefill.count, decode.count) == (1, 0)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_documents_packed_by_position_ids(model_type, device):
    stock, patched = stock_and_patched(model_type, device)
    batch = {**batch_for(stock, None), "position_ids": torch.tensor(POSITIONS, device=device)}
    with attention_calls() as calls:
        assert_matches(patched, stock, batch, use_cache=False)
    assert [(call["cu_seqlens"].tolist(), call["bias"]) for call in calls] == [([0, 6, 9, 11, 12, 22, 33], None)] * 2


def test_a_flattening_collators_boundaries_hold_with_the_cache_on(device):
    stock, patched = stock_and_patched("llama", device)
    documents = [[5, 6, 7, 8], [9], [10, 11, 12]]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(
        [{"input_ids": d} for d in documents]
    )
    batch = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    alone = torch.cat([stock(torch.tensor([document], device=device)).logits for document in documents], dim=1)
    assert relative_error(patched(**batch).logits, alone) < 1e-4


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_a_callers_own_mask(hidden, device):
    stock, patched = stock_and_patched("llama", device)
    mask = (torch.rand(3, 1, LENGTH, LENGTH) > 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    mask[0, :, :2] = False  # rows that see no key, as left padding makes
    mask[0, :, :, :2] = False
    mask = (mask if hidden is None else torch.where(mask, 0.0, hidden)).to(device)
    ids = batch_for(stock, None)["input_ids"]
    ours = patched(ids, attention_mask=mask).logits
    assert relative_error(ours[:, 2:], stock(ids, attention_mask=mask).logits[:, 2:]) < 1e-4
    assert gradients(patched, loss_of(ours)).isfinite().all()


def test_a_mask_edited_in_place_between_layers(device):
    def unhide_first_key(module, args, kwargs):
        kwargs["attention_mask"][..., 0] = 0.0

    stock, patched = stock_and_patched("llama", device, "eager")
    batch = batch_for(stock)
    before = real_outputs(stock, batch)
    for model in (stock, patched):
        model.model.layers[0].register_forward_pre_hook(unhide_first_key, with_kwargs=True)
    assert relative_error(real_outputs(stock, batch), before) > 1e-2
    assert_matches(patched, stock, batch)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_padded_rows_equal_their_unpadded_runs(padding, device):
    _, model = stock_and_patched("llama", device)
    batch = batch_for(model, padding)
    logits = model(**batch).logits
    assert logits.isfinite().all()
    for ids, real, row in zip(batch["input_ids"], batch["attention_mask"].bool(), logits, strict=True):
        assert relative_error(row[real], model(ids[real][None]).logits[0]) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_five_cached_tokens_then_two_equal_the_uncached_run(model_type, static, device):
    stock, model = stock_and_patched(model_type, device)
    ids = batch_for(model, None)["input_ids"][:, :7]
    cache = transformers.StaticCache(model.config, 16) if static else transformers.DynamicCache(config=model.config)
    with attention_calls() as calls:
        parts = [model(part, past_key_values=cache).logits for part in ids.split(5, dim=1)]
    assert relative_error(torch.cat(parts, dim=1), stock(ids).logits) < 1e-4
    assert all(call["bias"] is None for call in calls)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "t5"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_generation(model_type, options, device):
    stock, patched = stock_and_patched(model_type, device)
    with attention_calls() as calls:
        tokens, logits = generated(patched, **options)
    stock_tokens, stock_logits = generated(stock, **options)
    assert torch.equal(tokens, stock_tokens)
    assert relative_error(logits, stock_logits) < 1e-4
    assert {call["bias"] is None for call in calls} == {model_type != "t5"}


@pytest.mark.parametrize("model_type", ["llama", "bert"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_dropout(model_type, reentrant, device):
    dropout = {"attention_dropout" if model_type == "llama" else "attention_probs_dropout_prob": 0.3}
    _, model = stock_and_patched(model_type, device, **dropout)
    batch, found = batch_for(model.train()), []
    for _ in range(2):
        torch.manual_seed(1)
        with attention_calls() as calls:
            found.append(gradients(model, loss_of(real_outputs(model, batch, use_cache=False))))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert [call["dropout"] for call in calls] == [0.3] * 4
    assert relative_error(*found) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "padding", "names"), [("llama", "left", ["reference", None]), ("bert", None, ["reference"])]
)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_recomputes_on_its_forwards_backend(model_type, padding, names, reentrant, device):
    _, model = stock_and_patched(model_type, device)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = 0
    for name in names:
        with attune.use_backend(name):
            loss = loss + loss_of(real_outputs(model, batch_for(model, padding)))
    with attention_calls() as calls, attune.use_backend("portable"):
        loss.backward()
    assert [call["requested"] for call in calls] == [name for name in reversed(names) for _ in range(2)]


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_autocast_is_as_accurate_as_stock(model_type, device):
    stock, patched = stock_and_patched(model_type, device)
    batch, found = batch_for(stock), []
    for model, enabled in ((stock, False), (stock, True), (patched, True)):
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            output = real_outputs(model, batch)
        found.append((output, gradients(model, loss_of(output))))
    for exact, theirs, ours in zip(*found, strict=True):
        assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("model_type", "field"), [("llama", "attentions"), ("bert", "attentions"), ("t5", "cross_attentions")]
)
def test_output_attentions_gives_eagers_weights(model_type, field, device):
    stock, patched = stock_and_patched(model_type, device, "eager")
    batch = batch_for(stock, "right")
    ours, theirs = (torch.stack(model(**batch, output_attentions=True)[field]) for model in (patched, stock))
    assert relative_error(ours, theirs) < 1e-4


def test_output_attentions_with_gradient_checkpointing(device):
    stock, patched = stock_and_patched("bert", device, "eager")
    patched.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_matches(patched, stock, batch_for(stock), output_attentions=True)


def test_device_map_hooks(tmp_path, device):
    stock = tiny_model("llama").to(device)
    stock.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], str(device)
    )
    model = attune.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map={**places, "model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    assert hasattr(model.model.layers[1], "_hf_hook")
    batch = batch_for(stock)
    with attention_calls() as calls, torch.no_grad():
        assert relative_error(real_outputs(model, batch), real_outputs(stock, batch)) < 1e-4
    assert [(call["causal"], call["bias"]) for call in calls] == [(True, None)] * 2


class Graphs(list):
    """A torch.compile backend that traces forward and backward, and keeps the graphs."""

    def __call__(self, graph, inputs):
        self.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile(self, model, fullgraph=True):
        torch.compiler.reset()
        return torch.compile(model, fullgraph=fullgraph, backend=lambda graph, inputs: self(graph, inputs))


@pytest.mark.parametrize(
    ("model_type", "padding", "how"),
    [
        ("llama", "left", "patch"),
        ("gpt2", None, "checkpointed"),
        ("gemma2", "right", "name"),
        ("llama4_text", "left", "patch"),
        ("bert", "right", "patch"),
        ("t5", "right", "patch"),
    ],
)
def test_fullgraph_compile(model_type, padding, how, device):
    stock, model = stock_and_patched(model_type, device)
    batch = batch_for(stock, padding)
    if how == "name":
        model = tiny_model(model_type, "attune").to(device)
    if how == "checkpointed":
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        batch["position_ids"] = torch.tensor(POSITIONS, device=device)
    assert_matches(Graphs().compile(model), stock, batch, use_cache=False)


def test_finding_documents_does_not_break_the_graph(device):
    stock, model = stock_and_patched("llama", device, num_hidden_layers=1)
    graphs = Graphs()
    compiled = graphs.compile(model, fullgraph=False)
    for positions in POSITIONS[::2]:
        batch = {**batch_for(stock, None), "position_ids": torch.tensor([positions], device=device)}
        assert_matches(compiled, stock, batch, use_cache=False)
    assert len(graphs) == 1


def test_patching_a_model_that_has_already_run_compiled(device):
    stock, graphs = tiny_model("llama", num_hidden_layers=1).to(device), Graphs()
    compiled, batch = graphs.compile(copy.deepcopy(stock)), batch_for(stock)
    real_outputs(compiled, batch)
    attune.patch(compiled, backend="portable")
    assert_matches(compiled, stock, batch)
    assert ["attune" in code for code in graphs] == [False, True]


def test_compiled_decoding_with_a_static_cache_compiles_once(device):
    stock, patched = stock_and_patched("llama", device)
    graphs, eager = Graphs(), patched.forward
    compiled = graphs.compile(eager)
    patched.forward = functools.wraps(eager)(
        lambda **inputs: (compiled if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)
    )
    assert relative_error(generated(patched, cache_implementation="static")[1], generated(stock)[1]) < 1e-4
    assert len(graphs) == 1


def test_a_layer_patched_alone_reads_the_masks_of_the_stock_model_around_it(device):
    stock = tiny_model("llama").to(device)
    model = copy.deepcopy(stock)
    attune.patch(model.model.layers[1])
    with attention_calls() as calls:
        for padding in ("left", None):
            assert_matches(model, stock, batch_for(stock, padding))
        assert (
            relative_error(generated(model, "ones", cache_implementation="static")[1], generated(stock, "ones")[1])
            < 1e-4
        )
    assert calls


def biased_eager_attention(module, query, key, value, attention_mask, **options):
    return modeling_llama.eager_attention_forward(module, query, key, value * module.gain, attention_mask, **options)


class UnusualAttention(modeling_llama.LlamaAttention):
    gain = 2.0

    def forward(self, hidden_states, attention_mask, **options):
        q = hidden_states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, biased_eager_attention)
        out, weights = interface(self, q, q[:, :2], q[:, 2:], attention_mask, scaling=self.scaling)
        return out.flatten(2), weights


def test_an_attention_function_that_does_more_than_attention_is_kept():
    models = [tiny_model("llama", name) for name in ("eager", "eager", "attune")]
    for model in models:
        model.model.layers[0].self_attn = UnusualAttention(model.config, 0)
    stock, patched, by_name = models
    entries = attention_entries(patched)
    assert not any(entry.applied for entry in entries)
    assert "biased_eager_attention gives other numbers" in entries[0].detail
    batch = batch_for(stock)
    assert torch.equal(real_outputs(patched, batch), real_outputs(stock, batch))
    assert_matches(by_name, stock, batch)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama4_text", "doge"])
def test_a_padded_query_under_a_pattern_that_is_not_understood_is_stocks(family, implementation, device):
    """With padding on the left, the usual loss reads one."""
    if (family, implementation) == ("doge", "sdpa") and transformers.__version__.startswith("5.17."):
        pytest.skip("stock loses its causal mask there")
    stock, patched = stock_and_patched(family, device, implementation)
    batch = batch_for(stock, "left")
    assert relative_error(patched(**batch).logits, stock(**batch).logits) < 1e-4


def test_a_model_on_meta_runs_under_another_devices_autocast():
    model = tiny_model("llama", "eager")
    attune.patch(model)
    with torch.autocast("cpu"):
        logits = model.to("meta")(torch.zeros(1, 3, dtype=torch.long, device="meta"), use_cache=True).logits
    assert logits.shape == (1, 3, model.config.vocab_size)
