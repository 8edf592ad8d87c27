"""`generate` on RWKV-6 and GSA."""

import pytest
import torch

from tests.models.golden import KINDS, assert_close, model_of, random_ids

every_kind = pytest.mark.parametrize("kind", KINDS)
searches = pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
NEW = 4
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # the one name that 5.17 knows


def generated(model, ids, **options):
    """The new tokens, and the logits that each was chosen from."""
    options = {"attention_mask": torch.ones_like(ids), **options}
    output = model.generate(
        ids, max_new_tokens=NEW, eos_token_id=None, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences[:, -NEW:], torch.stack(output.logits, dim=1)


def assert_left_padded_rows_generate_as_alone_without_a_cache(model, **search):
    ids = random_ids(2, 7, model.device)
    mask = (torch.arange(7) >= torch.tensor([[0], [4]])).long().to(model.device)
    alone = [generated(model, row[None], use_cache=False, **search) for row in (ids[0], ids[1, 4:])]
    expected = tuple(torch.cat(parts) for parts in zip(*alone, strict=True))
    assert_close(generated(model, ids, attention_mask=mask, **search), expected)


@pytest.mark.parametrize("kind", ["rwkv6", "gsa"])
@searches
def test_a_left_padded_batch_with_a_cache_equals_its_rows_without(kind, search, device):
    assert_left_padded_rows_generate_as_alone_without_a_cache(model_of(kind).to(device), **search)


def test_beams_carry_the_convolutions_state_too():
    assert_left_padded_rows_generate_as_alone_without_a_cache(model_of("gsa-options"), num_beams=3)


@every_kind
def test_each_step_runs_one_token(kind):
    model, lengths = model_of(kind), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[1]))
    generated(model, random_ids(2, 6))
    assert lengths == [6, 1, 1, 1]


@every_kind
@searches
def test_a_state_comes_before_the_prompt_and_a_cache_covers_its_start(kind, search):
    model, ids = model_of(kind), random_ids(2, 8)
    expected = generated(model, ids, **search)
    with torch.no_grad():
        start = model(ids[:, :5])
    for state in (start.state, start.past_key_values):
        assert_close(generated(model, ids[:, 5:], state=state, **search), expected)
    assert_close(generated(model, ids[:, 5:], state=start.state, use_cache=False, **search), expected)
    assert_close(generated(model, ids, past_key_values=start.past_key_values, **search), expected)


@every_kind
def test_a_conversation_goes_on_from_the_returned_cache(kind):
    model = model_of(kind)
    first = model.generate(random_ids(1, 5), max_new_tokens=3, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, random_ids(1, 2)], dim=1)
    assert_close(generated(model, ids, past_key_values=first.past_key_values), generated(model, ids))
    with pytest.raises(ValueError, match="pass it as state="):
        generated(model, ids[:, -2:], past_key_values=first.past_key_values)


def test_a_state_given_as_a_cache_is_refused_since_its_tokens_would_be_read_twice():
    model, ids = model_of("gsa"), random_ids(1, 6)
    with pytest.raises(TypeError, match="pass it as state="):
        generated(model, ids, past_key_values=model(ids[:, :4]).state)


@every_kind
def test_other_ways_to_give_the_prompt_change_nothing(kind):
    model, ids = model_of(kind), random_ids(2, 7)
    expected = generated(model, ids)
    assert_close(generated(model, ids, prefill_chunk_size=3), expected)
    assert_close(
        generated(model, ids[:, :0], inputs_embeds=model.get_input_embeddings()(ids), attention_mask=ids > 0), expected
    )


@pytest.mark.parametrize("kind", ["rwkv6", "gsa"])
def test_guidance_carries_its_own_cache(kind):
    model, ids = model_of(kind), random_ids(1, 5)
    assert_close(generated(model, ids, guidance_scale=3), generated(model, ids, guidance_scale=3, use_cache=False))


def test_several_samples_start_from_their_own_rows_state():
    model, ids = model_of("rwkv6"), random_ids(2, 8)
    options = {"do_sample": True, "num_return_sequences": 3}
    torch.manual_seed(1)
    expected = generated(model, ids, **options)
    torch.manual_seed(1)
    assert_close(generated(model, ids[:, 5:], state=model(ids[:, :5]).state, **options), expected)


def test_speculative_decoding_is_refused():
    with pytest.raises(ValueError, match="assisted generation is not supported"):
        model_of("rwkv6").generate(random_ids(1, 5), max_new_tokens=3, prompt_lookup_num_tokens=2)
