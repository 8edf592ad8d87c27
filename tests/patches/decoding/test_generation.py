import copy
import threading

import pytest
import torch
from transformers import DynamicCache, StoppingCriteriaList

from optimum import attune
from optimum.attune.models.recurrent.outputs import CACHE
from optimum.attune.patches.decoding import loop
from optimum.attune.runtime import graphs

from .pairs import NEW, RECURRENT, assert_generates_alike, assert_same, assert_same_cache, generated, pair, prompt

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2")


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
        {"num_beams": 2},
        {"use_cache": False},
        {"output_hidden_states": True},
        {"cache_implementation": "static", "disable_compile": True},
        {"prompt_lookup_num_tokens": 2},
        {"max_new_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_take_the_ordinary_loop(options, device, counts):
    ordinary, replayed = pair("llama", device)
    assert_generates_alike(ordinary, replayed, prompt(replayed, rows=1), **options)
    assert counts.captures == 0


def test_an_input_for_each_token_takes_the_ordinary_loop(device, counts):
    ordinary, replayed = pair("gpt2", device)
    inputs = prompt(replayed)
    assert_generates_alike(ordinary, replayed, {**inputs, "token_type_ids": inputs["attention_mask"]})
    assert counts.captures == 0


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
    monkeypatch.setattr(loop, "MIN_SLOTS", 1)
    monkeypatch.setattr(loop, "SLOTS_AHEAD", 8)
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


def test_an_unknown_family_is_reported(device):
    _, patched = pair("opt", device)
    (entry,) = [entry for entry in attune.patch(copy.deepcopy(patched)).entries if entry.patch == "decoding"]
    assert not entry.applied
    assert "not known" in entry.detail


@pytest.mark.parametrize("family", ["mistral", "rwkv4"])
def test_a_failed_capture_warns_once_and_generation_goes_on(family, device, counts, monkeypatch):
    ordinary, replayed = pair(family, device)
    record = graphs._record

    def record_a_host_read(step, device):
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
