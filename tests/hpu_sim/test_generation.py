"""Generation on the simulated card: few shapes, and the results of the CPU."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache, LogitsProcessorList, StoppingCriteriaList

from optimum import attune
from optimum.attune.runtime.graphs import bucket
from tests.hpu_sim.log import logged
from tests.hpu_sim.tensors import IS_LAZY
from tests.matrix.cells import MODELS
from tests.matrix.models import expected_and_patched, moved, prompts
from tests.patches.tiny import relative_error

OUTPUTS = {"return_dict_in_generate": True, "output_scores": True}


def generation_log(model, length, new_tokens, **options):
    inputs = {"input_ids": torch.randint(3, 90, (2, length)), "attention_mask": torch.ones(2, length).long()}
    inputs["attention_mask"][0, : length // 3] = 0
    if model.config.is_encoder_decoder:
        inputs = {"input_features": torch.randn(2, 8, 24)}
    inputs = moved(inputs, "hpu")
    with logged() as log:
        model.generate(**inputs, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options)
    return log


def warm_log(model, length, new_tokens, **options):
    """In lazy mode, that of a call which finds its step recorded."""
    if IS_LAZY:
        generation_log(model, length, 5, **options)
    return generation_log(model, length, new_tokens, **options)


def test_buckets_hold_their_length_and_waste_little():
    assert sorted({bucket(length) for length in range(1, 257)}) == [32, 48, 64, 96, 128, 192, 256]
    assert all(length <= bucket(length) < 1.5 * length for length in range(32, 5000))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "Whisper"] + ["mistral", "qwen3_5_text"])
def test_other_prompts_and_more_tokens_in_a_bucket_need_no_new_shape(name):
    # Mistral's window is 36: it fills up during decoding.
    _, model = expected_and_patched(name, "hpu", **{"sliding_window": 36} if name == "mistral" else {})
    first, second = warm_log(model, 5, 7 if name == "mistral" else 3), generation_log(model, 19, 9)
    assert second.shapes <= first.shapes
    assert len(second.reads) - len(first.reads) == (2 if name == "mistral" else 6)  # The chosen tokens.


@pytest.mark.parametrize("name", ["Llama", "RWKV-4", "RWKV-6"])
def test_sampled_beams_need_no_new_shape(name):
    _, model = expected_and_patched(name, "hpu")
    options = {"num_beams": 2, "do_sample": True}
    first, second = warm_log(model, 5, 3, **options), generation_log(model, 19, 6, **options)
    assert second.shapes <= first.shapes


def test_whispers_decoder_needs_no_new_shape_per_token():
    _, model = expected_and_patched("Whisper", "hpu")
    known = warm_log(model, 5, 3).shapes
    few, many = (generation_log(model, 5, count).shapes - known for count in (5, 12))
    assert len(few) == len(many)  # What Whisper does with the finished sequence depends on its length.


def after_its_length(row, ids):
    return [3 + len(ids), 50]


def assert_same(ours, theirs):
    assert (ours.sequences.device.type, ours.sequences.tolist()) == ("hpu", theirs.sequences.tolist())
    assert relative_error(*(torch.stack(it.scores).cpu().exp() for it in (ours, theirs))) < 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Llama", {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2}),
        ("Llama", {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "max_length": 15, "max_new_tokens": None}),
        ("Llama", {"attention_mask": None}),
        ("Llama", {"use_cache": False}),
        ("Llama", {"cache_implementation": "static"}),
        ("Llama", {"cache_implementation": "dynamic"}),
        ("Llama", {"eos_token_id": list(range(1, 40)), "bad_words_ids": [[50, 51], [52]]}),
        ("Llama", {"prefix_allowed_tokens_fn": after_its_length}),
        *((name, {}) for name in ("mistral", "mixtral", "t5", "qwen3_5_text")),
        *((name, {"num_beams": 2}) for name in ("GPT-2", "Whisper", "RWKV-4", "GSA")),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_options_give_the_results_of_the_cpu(name, options):
    results = []
    for model in expected_and_patched(name, "hpu"):
        torch.manual_seed(0)
        results.append(
            model.generate(**moved(prompts(model) | {"max_new_tokens": 4} | options, model.device), **OUTPUTS)
        )
    assert_same(*reversed(results))


def test_a_callers_processor_and_criterion_see_the_true_tokens_on_its_device():
    expected, model = expected_and_patched("Llama", "hpu")
    results = []
    for one in (model, expected):
        boost, seen = torch.linspace(0, 3, 96).to(one.device), []

        def stops(ids, scores, seen=seen):
            seen.append((ids.device.type, ids.shape[1]))
            return torch.full((3,), len(seen) == 3, device=ids.device)

        processors = LogitsProcessorList([lambda ids, scores, boost=boost: scores + boost])
        helpers = {"logits_processor": processors, "stopping_criteria": StoppingCriteriaList([stops])}
        results.append(one.generate(**moved(prompts(one), one.device), **helpers, max_new_tokens=9, **OUTPUTS))
        assert seen == [(one.device.type, length) for length in (12, 13, 14)]
    assert_same(*results)


@pytest.mark.parametrize("name", ["Llama", "RWKV-6"])
def test_going_on_from_what_was_returned_equals_one_call(name):
    expected, model = expected_and_patched(name, "hpu")
    ids = torch.arange(3, 10)[None]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, **OUTPUTS}
    first = model.generate(ids.to("hpu"), **options)
    cache = {key: value for key, value in first.items() if key not in ("sequences", "scores")}
    assert bool(cache) == (name == "RWKV-6")
    assert_same(
        model.generate(first.sequences, **cache, **options), expected.generate(first.sequences.cpu(), **options)
    )


def test_rwkv4s_returned_state_holds_no_padding():
    states = []
    for model in expected_and_patched("RWKV-4", "hpu"):
        result = model.generate(**moved(prompts(model), model.device), max_new_tokens=3, **OUTPUTS)
        (state,) = [value for value in result.values() if isinstance(value, list)]
        states.append(torch.stack(state).cpu())
    assert relative_error(*reversed(states)) < 1e-4


@pytest.mark.parametrize(("name", "length"), [("Llama", 9), ("t5", 3)])
def test_a_callers_cache_is_filled_without_padding(name, length):
    _, model = expected_and_patched(name, "hpu")
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if name == "t5" else DynamicCache()
    model.generate(torch.arange(3, 10, device="hpu")[None], past_key_values=cache, max_new_tokens=3, min_new_tokens=3)
    assert cache.get_seq_length() == length


def test_copies_generate_with_their_own_weights_and_the_cpu_is_left_alone():
    stock, model = expected_and_patched("Llama", "cpu")
    options = prompts(stock) | {"max_new_tokens": 3, **OUTPUTS}
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.lm_head.weight.data.zero_()
    for one in copies:
        result = one.generate(**options)
        assert result.keys() == stock.generate(**options).keys()
        assert result.sequences.tolist() == stock.generate(**options).sequences.tolist()


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("phi3", {}, "prepares its own inputs"),
        ("llama4_text", {"floor_scale": 4, "no_rope_layers": [1, 0]}, "place in the cache"),
    ],
)
def test_a_model_that_padding_could_change_is_left_and_reported(name, fields, reason):
    expected, model = expected_and_patched(name, "hpu", **fields)
    options = prompts(expected) | {"max_new_tokens": 3, **OUTPUTS}
    assert_same(model.generate(**moved(options, "hpu")), expected.generate(**options))
    (entry,) = [entry for entry in attune.patch(model).entries if entry.patch == "shapes"]
    assert not entry.applied
    assert reason in entry.detail


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_peft_generates_as_on_the_cpu(kind):
    peft = pytest.importorskip("peft")
    fields = {"init_lora_weights": False} if kind == "LoraConfig" else {"num_virtual_tokens": 3}
    results = []
    for model in expected_and_patched("Llama", "cpu"):
        torch.manual_seed(0)
        device = "hpu" if results else "cpu"
        wrapped = peft.get_peft_model(model, getattr(peft, kind)(task_type="CAUSAL_LM", **fields)).to(device)
        results.append(wrapped.generate(**moved(prompts(model), device), max_new_tokens=3, **OUTPUTS))
    assert_same(*reversed(results))
