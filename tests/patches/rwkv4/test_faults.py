"""Each known fault of transformers' RWKV: one check that stock fails and the patched model passes."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers

from tests.patches.rwkv4.tiny import (
    Work,
    assert_gradients,
    assert_near,
    assert_same_bits,
    logits_and_state,
    oracle,
    padding,
    patched_model,
    random_state,
    stock_fails,
    stock_model,
    tokens,
)

IN_PLACE = (RuntimeError, "inplace operation")
WRONG = (AssertionError,)


def backward_in_eval_mode(model):
    ids = tokens(model.device)
    assert_gradients(model, partial(logits_and_state, model, ids), ids)


def backward_with_the_cache(model):
    ids = tokens(model.device)
    assert_gradients(model.train(), partial(logits_and_state, model, ids, use_cache=True), ids, final_state=True)


def backward_through_a_carried_state(model):
    ids = tokens(model.device)

    def in_segments():
        state, pieces = None, []
        for piece in ids.split([3, 2, 2], dim=1):
            logits, state = logits_and_state(model, piece, state=state, use_cache=True)
            pieces.append(logits)
        return torch.cat(pieces, dim=1), state

    assert_gradients(model.train(), in_segments, ids)


def backward_into_a_learned_state(model):
    ids, state = tokens(model.device), random_state(model.device, requires_grad=True)
    assert_gradients(model.train(), partial(logits_and_state, model, ids, state=state), ids, state=state)


def checkpointing_with_the_cache(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    backward_with_the_cache(model)


@torch.no_grad()
def calling_twice_with_one_state(model):
    ids, state = tokens(model.device), random_state(model.device)
    first, second = (model(ids, state=state).logits for _ in range(2))
    assert torch.equal(first, second)
    assert all(map(torch.equal, state, random_state(model.device)))


def generate(model, **options):
    ids = tokens(model.device, batch=2)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, **options)


def cached_generation_at_batch_two(model):
    assert torch.equal(generate(model, use_cache=True), generate(stock_model(model.device), use_cache=False))


def beam_search_with_the_cache(model):
    beams = partial(generate, num_beams=3, num_return_sequences=3)
    assert torch.equal(beams(model, use_cache=True), beams(stock_model(model.device), use_cache=False))


@torch.no_grad()
def left_padding(model):
    ids = tokens(model.device)
    padded = model(ids, attention_mask=padding("left", model.device)).logits
    assert_near(padded[1:2, 3:], stock_model(model.device)(ids[1:2, 3:]).logits)


def guidance_with_the_cache(model):
    guided = partial(model.generate, tokens(model.device, batch=1), guidance_scale=3.0, max_new_tokens=6)
    assert torch.equal(guided(use_cache=True), guided(use_cache=False))


@torch.no_grad()
def packed_documents(model):
    ids, positions = tokens(model.device), torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=model.device)
    assert_near(model(ids, position_ids=positions).logits[:, 3:], oracle(stock_model(), ids[:, 3:])[0])


def lora_on_the_rescaled_projections(model):
    ids = tokens(model.device)
    config = peft.LoraConfig(target_modules=["output", "value"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    expected = oracle(copy.deepcopy(adapted).merge_and_unload(), ids)[0]
    assert_near(adapted.eval()(ids).logits, expected)


@torch.no_grad()
def loading_weights_after_eval(model):
    ids, fresh = tokens(model.device), stock_model()
    model(ids)
    model.load_state_dict(fresh.state_dict())
    assert_near(model(ids).logits, oracle(fresh, ids)[0])


@torch.no_grad()
def float16_train_and_eval_round_trip(model):
    model.rwkv.blocks[-1].attention.output.weight.mul_(1e-3)  # as small as many trained weights
    before = copy.deepcopy(model.half().state_dict())
    for training in (False, True):
        model.train(training)(tokens(model.device))
    assert_same_bits(model.state_dict(), before)


def work_of_a_step(model, length):
    layer = model.rwkv.blocks[0].attention
    hidden = torch.randn(1, length, model.config.hidden_size, device=model.device)
    with Work() as work:
        layer(hidden)[0].sum().backward()
    return work


def backward_is_linear_in_the_length(model):
    assert work_of_a_step(model, 256).elements < 5 * work_of_a_step(model, 64).elements


def no_python_loop_over_tokens(model):
    assert work_of_a_step(model, 128).operations - work_of_a_step(model, 64).operations < 64


FAULTS = {
    backward_in_eval_mode: IN_PLACE,
    backward_with_the_cache: IN_PLACE,
    backward_through_a_carried_state: IN_PLACE,
    backward_into_a_learned_state: (RuntimeError, "in-place operation"),
    checkpointing_with_the_cache: (RuntimeError,),
    calling_twice_with_one_state: WRONG,
    cached_generation_at_batch_two: WRONG,
    beam_search_with_the_cache: (ValueError, "beam search"),
    left_padding: WRONG,
    guidance_with_the_cache: WRONG,
    packed_documents: WRONG,
    lora_on_the_rescaled_projections: WRONG,
    loading_weights_after_eval: WRONG,
    float16_train_and_eval_round_trip: WRONG,
    backward_is_linear_in_the_length: WRONG,
    no_python_loop_over_tokens: WRONG,
}


@pytest.mark.parametrize("check", FAULTS)
def test_stock_fails(check):
    with stock_fails(*FAULTS[check]):
        check(stock_model())


@pytest.mark.parametrize("check", FAULTS)
def test_the_patched_model_passes(check, device):
    check(patched_model(device))


def test_saving_after_eval(tmp_path, device):
    def check(model):
        with torch.no_grad():
            model(tokens(device))
        model.save_pretrained(tmp_path)
        loaded = transformers.RwkvForCausalLM.from_pretrained(tmp_path)
        assert_same_bits(loaded.state_dict(), stock_model().state_dict())

    with stock_fails(*WRONG):
        check(stock_model(device))
    check(patched_model(device))


def test_the_oracle_agrees_with_stock_where_stock_works():
    model, ids = stock_model().train(), tokens()
    assert_gradients(model, partial(logits_and_state, model, ids), ids)
