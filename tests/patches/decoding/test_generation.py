import copy
import threading
from unittest import mock

import pytest
import torch
import transformers
from transformers import DynamicCache, StaticCache, StoppingCriteriaList

from optimum import attune
from optimum.attune.backends import devices
from optimum.attune.models.recurrent.outputs import CACHE
from optimum.attune.patches.attention import forward as attention
from optimum.attune.patches.decoding import ahead, loop, plan
from optimum.attune.runtime import graphs
from optimum.attune.runtime.caches import Memory
from tests.sweep.inputs import batch_for
from tests.sweep.models import build

from .pairs import NEW, RECURRENT, assert_generates_alike, assert_same, assert_same_cache, generated, kept, pair, prompt

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "opt")


@pytest.mark.parametrize("family", [*FAMILIES, *RECURRENT])
def test_tokens_logits_and_cache_equal_the_ordinary_loops(family, device, counts):
    ordinary, replayed = pair(family, device)
    padded = assert_generates_alike(ordinary, replayed)
    assert (counts.captures, counts.replays) == (1, NEW - 2)
    shorter = {"input_ids": prompt(replayed, None)["input_ids"][:, :2]}
    assert_same_cache(*assert_generates_alike(ordinary, replayed, shorter))
    assert (counts.captures, counts.replays) == (1, 2 * NEW - 3)
    assert_same_cache(*padded)  # The second call has not written into what the first returned.


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 4},
        {"num_beams": 3},
        {"cache_implementation": "static", "disable_compile": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_leave_the_step_alone_are_replayed(options, device, counts):
    ordinary, replayed = pair("llama", device)
    assert_generates_alike(ordinary, replayed, prompt(replayed, rows=1), **options)
    assert counts.replays == NEW - 2


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"output_hidden_states": True},
        {"prompt_lookup_num_tokens": 2},
        {"max_new_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_take_the_ordinary_loop(options, device, counts):
    ordinary, replayed = pair("llama", device)
    assert_generates_alike(ordinary, replayed, prompt(replayed, rows=1), **options)
    assert counts.captures == 0


def test_an_input_for_each_token_is_replayed(device, counts):
    ordinary, replayed = pair("gpt2", device)
    inputs = prompt(replayed)
    assert_generates_alike(ordinary, replayed, {**inputs, "token_type_ids": inputs["attention_mask"]})
    assert counts.replays == NEW - 2


@pytest.mark.parametrize(
    "family", ["olmo2", "qwen3_moe", "qwen3_next", "falcon_h1", "mamba", "t5", "whisper", "gemma3"]
)
@pytest.mark.parametrize("beams", [1, 2])
def test_experts_hybrids_and_encoder_decoders(family, beams, device, counts):
    ordinary = build(family).eval().to(device)
    attune.patch(replayed := copy.deepcopy(ordinary))
    inputs = {name: it.to(device) for name, it in batch_for(ordinary, "left").items() if "decoder" not in name}
    if family == "qwen3_moe" and device.type == "cpu":  # Stock's loop over experts reads on the host.
        replayed.set_experts_implementation("batched_mm")
    assert_generates_alike(ordinary, replayed, inputs, num_beams=beams)
    assert (counts.captures, counts.replays) == (1, NEW - 2)


def test_sources_of_other_lengths_share_a_recording(device, counts):
    ordinary, replayed = pair("t5", device)
    inputs = {name: it for name, it in prompt(replayed, "right").items() if "decoder" not in name}
    assert_generates_alike(ordinary, replayed, inputs)
    assert_generates_alike(ordinary, replayed, {name: it[:, :3] for name, it in inputs.items()})
    assert (counts.captures, counts.replays) == (1, 2 * NEW - 3)


@pytest.mark.parametrize("family", ["rwkv4", "rwkv6"])
def test_beams_of_a_recurrent_model(family, device, counts):
    assert_generates_alike(*pair(family, device), num_beams=3)
    assert counts.replays == NEW - 2


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_static_cache_of_the_callers_is_filled(family, device, counts):
    results = []
    for model in pair(family, device):
        cache = StaticCache(config=model.config, max_cache_len=40)
        first = generated(model, **{CACHE: cache}, disable_compile=True)
        mask = torch.nn.functional.pad(prompt(model)["attention_mask"], (0, NEW), value=1)
        results.append(
            generated(model, {"input_ids": first.sequences, "attention_mask": mask, CACHE: cache}, disable_compile=True)
        )
    assert_same(*results)
    assert counts.replays == 2 * NEW - 3


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_padding_between_the_prompt_and_the_new_tokens(family, device, counts):
    ordinary, replayed = pair(family, device)
    inputs = prompt(replayed)
    inputs["attention_mask"][:, -2] = 0
    assert_same_cache(*assert_generates_alike(ordinary, replayed, inputs))
    assert counts.replays == NEW - 2


def test_rows_store_no_padding(device):
    _, replayed = pair("llama", device)
    generated(replayed)
    (recording,) = kept(replayed)
    (ring,) = recording.memory._rings.values()
    assert ring.lengths.tolist() == (prompt(replayed)["attention_mask"].sum(1) + NEW - 1).tolist()


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_equal_prompts_run_once_and_without_their_padding(family, device):
    ordinary = build(family).eval().to(device)
    attune.patch(replayed := copy.deepcopy(ordinary), skip_padding=True)
    inputs = {name: it[[0, 0, 2, 1, 2, 0]] for name, it in prompt(replayed).items()}
    assert_generates_alike(ordinary, replayed, inputs)
    with mock.patch.object(attention, "_attend", wraps=attention._attend) as attend:
        generated(replayed, inputs, max_new_tokens=1)
    queries = attend.call_args.args[1]
    assert len(queries) * queries.shape[2] <= (22 if family == "llama" else 33) < inputs["input_ids"].numel()


def test_a_value_that_a_recording_freezes_is_found(device, counts, monkeypatch):
    ordinary, replayed = pair("llama", device)
    monkeypatch.setattr(graphs, "_record", lambda step, *unused: lambda: None)
    assert_generates_alike(ordinary, replayed)
    decoding = attune.stats(replayed).paths["decoding"]
    assert decoding.taken == 0
    assert "a replay does not give the ordinary step's result" in decoding.not_taken


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.3}, {"do_sample": True, "top_p": 0.8, "temperature": 1.3}],
    ids=["greedy", "penalty", "sampled"],
)
@pytest.mark.parametrize("stops", [0, 1, 3])
def test_the_loop_that_runs_ahead_gives_the_same_tokens_and_random_numbers(options, stops, device, monkeypatch):
    ordinary, replayed = pair("llama", device)
    options |= {"max_new_tokens": 14, "return_dict_in_generate": False, "output_logits": False}
    inputs = prompt(replayed, rows=max(1, stops))
    ends = generated(ordinary, inputs, **options)[:, -9].tolist() if stops else None
    monkeypatch.setattr(devices, "read_later", reads := mock.Mock(wraps=devices.read_later))
    monkeypatch.setattr(loop, "run_ahead", ran := mock.Mock(wraps=ahead.run_ahead))
    expected = generated(ordinary, inputs, **options, eos_token_id=ends).tolist(), torch.rand(1, device=device)
    for _ in range(2):
        reads.reset_mock()
        assert (
            generated(replayed, inputs, **options, eos_token_id=ends).tolist(),
            torch.rand(1, device=device),
        ) == expected
    assert ran.call_count == 2
    if not stops or len(options) == 3:
        assert reads.call_count <= (3 if stops else 0)


def test_fast_sampling_repeats_under_a_seed_and_keeps_to_the_filters(device):
    ordinary, replayed = pair("llama", device)
    attune.patch(replayed, "reference" if device.type == "cpu" else None, fast_sampling=True)
    options = {"do_sample": True, "return_dict_in_generate": False, "output_logits": False, "repetition_penalty": 1.3}
    first, second = (generated(replayed, **options, top_p=0.9, temperature=2.0) for _ in range(2))
    greedy = generated(ordinary, **options | {"do_sample": False})
    assert first.tolist() == second.tolist() != greedy.tolist()
    for narrow in ({"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}):
        assert generated(replayed, **options, **narrow).tolist() == greedy.tolist()
    assert attune.stats(replayed).paths["sampling"].taken == 5 * NEW


@pytest.mark.parametrize("place", ["memory", "capture"])
def test_a_lack_of_memory_gives_the_same_tokens_and_is_tried_again(place, device, counts):
    ordinary, replayed = pair("llama", device)
    target = (Memory, "load") if place == "memory" else (graphs, "_record")
    with mock.patch.object(*target, side_effect=torch.OutOfMemoryError), pytest.warns(RuntimeWarning, match="Memory"):
        assert_same_cache(*assert_generates_alike(ordinary, replayed))
    assert_generates_alike(ordinary, replayed)
    assert counts.replays == NEW - 2


class Collector(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def test_rows_stop_and_stream_as_usual(device, counts):
    ordinary, replayed = pair("llama", device)
    stop = int(generated(ordinary).sequences[0, -NEW + 2])
    criteria = StoppingCriteriaList([lambda ids, scores: ids.new_full((3,), ids.shape[1] >= 16).bool()])
    ours, theirs = Collector(), Collector()
    actual = generated(replayed, eos_token_id=stop, stopping_criteria=criteria, streamer=ours)
    expected = generated(ordinary, eos_token_id=stop, stopping_criteria=criteria, streamer=theirs)
    assert_same(actual, expected)
    assert_same_cache(actual, expected)
    assert ours == theirs
    assert (actual.sequences[0, -1], counts.replays) == (0, 3)


def test_embeddings_and_positions_of_the_callers(device, counts):
    ordinary, replayed = pair("llama", device)
    inputs = prompt(replayed)
    embeds = ordinary.get_input_embeddings()(inputs.pop("input_ids")).detach()
    positions = 2 * inputs["attention_mask"].cumsum(1)
    assert_generates_alike(ordinary, replayed, {**inputs, "inputs_embeds": embeds, "position_ids": positions})
    assert counts.replays == NEW - 2


@pytest.mark.parametrize("family", ["qwen2", "gsa"])
def test_a_conversation_goes_on_from_its_cache(family, device, counts):
    results = []
    for model in pair(family, device):
        first = generated(model, prompt(model, None))
        longer = torch.cat([first.sequences, first.sequences[:, :2]], 1)
        inputs = {"input_ids": longer, "attention_mask": torch.ones_like(longer), CACHE: first[CACHE]}
        results.append((generated(model, inputs, return_dict_in_generate=False, output_logits=False), first))
    (expected, theirs), (actual, ours) = results
    assert actual.tolist() == expected.tolist()
    assert_same_cache(ours, theirs)
    assert counts.replays == 2 * NEW - 3


def test_a_cache_that_ignores_the_models_window_takes_the_ordinary_loop(device, counts):
    ordinary, replayed = pair("mistral", device)
    assert_same(generated(replayed, **{CACHE: DynamicCache()}), generated(ordinary, **{CACHE: DynamicCache()}))
    assert counts.captures == 0


@pytest.mark.parametrize("window", [4, 40])
def test_the_cache_grows_by_buckets(window, device, counts, monkeypatch):
    monkeypatch.setattr(plan, "MIN_SLOTS", 1)
    monkeypatch.setattr(plan, "SLOTS_AHEAD", 8)
    ordinary, replayed = pair("qwen2", device, sliding_window=window)
    assert_same_cache(*assert_generates_alike(ordinary, replayed, max_new_tokens=34))
    assert (counts.captures, counts.replays) == (2, 31)


_FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}


@pytest.mark.parametrize(
    ("family", "rope", "fields", "replays"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 18}, 5),
        ("llama", {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 17, **_FACTORS}, {}, 5),
        ("phi3", {"rope_type": "longrope", **_FACTORS}, {"original_max_position_embeddings": 17}, 5),
    ],
    ids=["dynamic", "longrope", "phi3"],
)
def test_frequencies_that_depend_on_the_length(family, rope, fields, replays, device, counts):
    ordinary, replayed = pair(family, device, rope_parameters={"rope_theta": 100.0, **rope}, **fields)
    assert_generates_alike(ordinary, replayed, max_new_tokens=12)
    assert counts.replays == replays
    assert_generates_alike(ordinary, replayed, max_new_tokens=12)
    assert counts.replays >= 2 * replays


def test_calls_that_overlap_share_no_recording(device, counts):
    ordinary, replayed = pair("llama", device)
    generated(replayed)
    other = {name: x.flip(0) for name, x in prompt(replayed).items()}
    results = []

    def let_another_thread_generate(ids, scores):
        if ids.shape[1] == 14:
            thread = threading.Thread(target=lambda: results.append(generated(replayed, other)))
            thread.start()
            thread.join()
        return scores

    assert_same(generated(replayed, logits_processor=[let_another_thread_generate]), generated(ordinary))
    assert_same(results[0], generated(ordinary, other))
    assert counts.captures == 1  # A capture would break the first thread's sampling.


def test_an_interrupted_call_leaves_the_next_right(device, counts):
    ordinary, replayed = pair("llama", device)

    def interrupt(ids, scores):
        if ids.shape[1] == 14:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generated(replayed, logits_processor=[interrupt])
    assert_generates_alike(ordinary, replayed)
    assert counts.captures == 1


def test_a_model_with_other_attention_is_reported(device):
    _, patched = pair("bloom", device)
    (entry,) = [entry for entry in attune.patch(copy.deepcopy(patched)).entries if entry.patch == "decoding"]
    assert not entry.applied
    assert "not patched" in entry.detail


@pytest.mark.parametrize("family", ["mistral", "rwkv4"])
def test_a_failed_capture_warns_once_and_generation_goes_on(family, device, counts, monkeypatch):
    ordinary, replayed = pair(family, device)
    record = graphs._record

    def record_a_host_read(step, device, *pool):
        return record(lambda: (step(), torch.ones(1, device=device).item()), device)

    monkeypatch.setattr(graphs, "_record", record_a_host_read)
    with pytest.warns(RuntimeWarning, match="without a graph") as caught:
        results = [assert_generates_alike(ordinary, replayed, do_sample=True) for _ in range(2)]
    assert_same_cache(*results[0])
    assert sum("without a graph" in str(it.message) for it in caught) == 1
    assert (counts.captures, counts.replays) == (1, 0)

    monkeypatch.setattr(graphs, "_record", record)
    assert_generates_alike(ordinary, copy.deepcopy(replayed))
    assert counts.replays == NEW - 2


@pytest.mark.parametrize("spare", [0, 2])
def test_no_step_runs_past_the_table_of_positions_once_all_rows_have_ended(spare, device, counts):
    def ends(ids, scores):
        return scores.index_fill(1, torch.tensor([1], device=device), 1e4 if ids.shape[1] == 21 - spare else -1e4)

    models, ids = pair("gpt2", device, n_positions=21), torch.arange(3, 14, device=device)[None]
    options = {"max_new_tokens": 30, "eos_token_id": 1, "logits_processor": transformers.LogitsProcessorList([ends])}
    assert torch.equal(*(model.generate(ids, **options) for model in models))
    assert counts.replays


@pytest.mark.parametrize(
    ("padding", "chunk", "options"),
    [("left", 1, {}), ("left", 1, {"num_beams": 2}), ("right", 1, {}), ("right", 10, {})],
    ids=["left", "beams", "right", "last"],
)
@pytest.mark.parametrize("adapter", [None, "PromptTuningConfig", "PrefixTuningConfig"])
def test_a_chunk_of_one_token_is_the_prompts_and_may_be_padding(adapter, padding, chunk, options, device, counts):
    ordinary = build("llama").eval().to(device)
    inputs = prompt(ordinary, padding)
    if adapter is not None:
        peft = pytest.importorskip("peft")
        ordinary = peft.get_peft_model(ordinary, getattr(peft, adapter)(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    attune.patch(replayed := copy.deepcopy(ordinary.eval()))
    for _ in range(2):  # The second call finds a recording, which it could take up at once.
        assert_generates_alike(ordinary, replayed, inputs, prefill_chunk_size=chunk, **options)
    assert (counts.captures, counts.replays) == (1, 2 * NEW - 3)


@pytest.mark.parametrize("repeats_the_past", [True, False])
def test_a_conversation_in_chunks_replays_each_new_token_and_no_other(repeats_the_past, device, counts):
    results = []
    for model in pair("llama", device):
        inputs = prompt(model)
        first = generated(model, inputs)
        ids = torch.cat([first.sequences, inputs["input_ids"]], 1)
        mask = inputs["attention_mask"]
        mask = torch.cat([torch.nn.functional.pad(mask, (0, NEW), value=1), mask], 1)
        ids = ids if repeats_the_past else ids[:, first[CACHE].get_seq_length() :]
        inputs = {"input_ids": ids, "attention_mask": mask, CACHE: first[CACHE]}
        results.append(generated(model, inputs, prefill_chunk_size=1))
    assert_same(*results)
    # transformers 5.17 feeds a repeated past again. The cache then outgrows the mask, and nothing is replayed.
    calls = 1 if results[0][CACHE].get_seq_length() >= mask.shape[1] + NEW else 2  # The second has padding inside.
    assert (counts.captures, counts.replays) == (calls, calls * (NEW - 2))


@pytest.mark.parametrize("activated", [False, True])
def test_equal_prompts_with_an_adapter_or_an_offset_for_each_row(activated, device, counts):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[7] if activated else None
    )
    ordinary = peft.get_peft_model(build("llama").to(device), config).eval()
    attune.patch(replayed := copy.deepcopy(ordinary))
    ids = torch.arange(3, 12, device=device).repeat(3, 1)
    options = {} if activated else {"adapter_names": ["default", "__base__", "default"]}
    assert_generates_alike(ordinary, replayed, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, **options)
    assert counts.captures == 0
