"""What a patched RWKV-4 computes."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.models.rwkv import modeling_rwkv

from optimum import attune
from tests.patches.rwkv4.tiny import (
    LAYERS,
    WIDTH,
    Work,
    assert_gradients,
    assert_near,
    assert_same_bits,
    in_float64,
    logits_and_state,
    oracle,
    padding,
    patched_model,
    plain_sums,
    random_state,
    stock_model,
    tokens,
    wkv4_calls,
)
from tests.patches.spies import HostReads


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("return_dict", [False, True])
@torch.no_grad()
def test_every_output_is_stocks(training, return_dict, device):
    options = {"output_attentions": True, "output_hidden_states": True, "use_cache": True, "logits_to_keep": 2}
    actual, expected = (
        build(device, rescale_every=2).train(training)(tokens(device), return_dict=return_dict, **options)
        for build in (patched_model, stock_model)
    )
    assert type(actual) is type(expected)
    actual, expected = ([*(output.to_tuple() if return_dict else output)] for output in (actual, expected))
    assert type(actual[1]) is list
    assert [(part.shape, part.dtype, part.stride()) for part in actual[1]] == [
        (part.shape, part.dtype, part.stride()) for part in expected[1]
    ]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_the_cache_is_on_by_default_in_eval_mode_only(training):
    assert (patched_model().train(training)(tokens()).state is None) == training


@torch.no_grad()
def test_stock_continues_from_a_patched_models_state(device):
    ids, model = tokens(device), patched_model(device)
    state = model(ids[:, :4]).state
    assert_near(stock_model(device)(ids[:, 4:], state=state).logits, oracle(model, ids)[0][:, 4:])


@pytest.mark.parametrize("kind", [None, "left", "right", "holes"])
@pytest.mark.parametrize(("training", "rows"), [(True, 0), (True, 1), (False, 3)])
def test_all_gradients_match_float64(kind, training, rows, device):
    model, ids, mask = patched_model(device).train(training), tokens(device), kind and padding(kind, device)
    state = random_state(device, rows, requires_grad=True) if rows else None
    run = partial(logits_and_state, model, ids, attention_mask=mask, state=state, use_cache=True)
    assert_gradients(model, run, ids, mask, state, final_state=True)


def test_a_float64_model_is_float64_throughout():
    model, ids, mask = patched_model().double(), tokens(), padding("holes")
    state = [part.double().requires_grad_() for part in random_state()]
    run = partial(logits_and_state, model, ids, attention_mask=mask, state=state)
    assert_gradients(model, run, ids, mask, state, final_state=True, tolerance=1e-9)


@pytest.mark.parametrize("pieces", [[1] * 7, [5, 2]], ids=["single tokens", "two segments"])
@pytest.mark.parametrize("whole_mask", [False, True])
def test_padded_segments_equal_one_pass(pieces, whole_mask, device):
    model, ids, mask = patched_model(device), tokens(device), padding("holes", device)

    def in_segments():
        state, outputs, end = None, [], 0
        for length in pieces:
            start, end = end, end + length
            seen = mask[:, 0 if whole_mask else start : end]
            logits, state = logits_and_state(model, ids[:, start:end], attention_mask=seen, state=state)
            outputs.append(logits)
        return torch.cat(outputs, dim=1), state

    assert_gradients(model, in_segments, ids, mask, final_state=True)


@torch.no_grad()
def test_padding_leaves_every_bit_of_the_state(device):
    ids, state = tokens(device), random_state(device)
    for length in (1, 7):
        output = patched_model(device)(ids[:, :length], torch.zeros_like(ids[:, :length]), state=state)
        assert all(map(torch.equal, output.state, state))
        assert output.logits.isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("carried", [False, True])
def test_checkpointing(reentrant, carried, device):
    model, ids, mask = patched_model(device).train(), tokens(device), padding("holes", device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    state = random_state(device, requires_grad=True) if carried else None
    run = partial(logits_and_state, model, ids, attention_mask=mask, state=state)
    with wkv4_calls() as calls:
        assert_gradients(model, run, ids, mask, state, final_state=carried)
    assert len(calls) == 2 * LAYERS


@pytest.mark.parametrize(("forward", "backward"), [("reference", None), (None, "reference")])
def test_a_checkpoint_recomputes_on_the_backend_of_its_forward_pass(forward, backward):
    model = patched_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with wkv4_calls() as calls:
        with attune.use_backend(forward):
            loss = model(tokens(), labels=tokens()).loss
        with attune.use_backend(backward):
            loss.backward()
    assert calls == [forward] * 2 * LAYERS


def test_a_learned_state_trains_a_frozen_model(device):
    model, ids = patched_model(device).requires_grad_(False), tokens(device)
    state = nn.ParameterList(random_state(device, batch=1))
    assert_gradients(model, partial(logits_and_state, model, ids, state=state), ids, state=list(state))


def generated(model, ids, **options):
    return model.generate(input_ids=ids, max_new_tokens=5, pad_token_id=0, **options)[:, -5:]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("use_cache", [False, True])
def test_padded_prompts_generate_what_each_does_alone(beams, use_cache, device):
    ids, mask, stock = tokens(device), padding("left", device), stock_model(device)
    mask[0, 2] = 0
    together = generated(patched_model(device), ids, attention_mask=mask, num_beams=beams, use_cache=use_cache)
    for row, real, actual in zip(ids, mask.bool(), together, strict=True):
        assert torch.equal(actual, generated(stock, row[real][None], num_beams=beams, use_cache=False)[0])


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_generation_continues_from_a_state(beams, use_cache, shared, device):
    model, ids = patched_model(device), tokens(device)
    if shared:
        ids[:, :4] = ids[0, :4].clone()
    state = model(ids[: 1 if shared else None, :4]).state
    actual = generated(model, ids[:, 4:], state=state, num_beams=beams, use_cache=use_cache)
    assert torch.equal(actual, generated(stock_model(device), ids, num_beams=beams, use_cache=False))


@torch.no_grad()
def test_attention_may_be_narrower_than_the_model(device):
    model, ids = patched_model(device, attention_hidden_size=8), tokens(device)
    logits, state = logits_and_state(model, ids[:, 4:], state=model(ids[:, :4]).state)
    expected, sums = oracle(model, ids)
    for pair in zip([logits, *plain_sums(state)], [expected[:, 4:], *sums], strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_float16_stays_in_range_without_touching_a_weight(autocast, device):
    model, ids = patched_model(device), tokens(device)
    last = model.rwkv.blocks[-1].feed_forward.value
    peaks = []
    with last.register_forward_hook(lambda module, inputs, output: peaks.append(output.abs().max())):
        model.train()(ids)
    last.weight.mul_(1.5 * torch.finfo(torch.float16).max / peaks[0])
    model = model if autocast else model.half()
    before = copy.deepcopy(model.state_dict())
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        assert not model.train()(ids).logits.isfinite().all()
        logits = model.eval()(ids).logits
    assert_near(logits, oracle(model, ids)[0], 1e-2)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
)
def test_half_precision_is_as_accurate_as_stock(dtype, autocast, device):
    ids = tokens(device, batch=4, length=24)

    def gradient(model):
        model = (model if autocast else model.to(dtype)).train()
        with torch.autocast(device.type, dtype, enabled=autocast):
            loss = model(ids, labels=ids).loss
        loss.backward()
        return torch.cat([parameter.grad.double().flatten() for parameter in model.parameters()])

    exact = gradient_in_float64(ids)
    errors = [(gradient(build(device)).cpu() - exact).norm() for build in (patched_model, stock_model)]
    assert errors[0] <= 2 * errors[1]


def gradient_in_float64(ids):
    weights = [(name, tensor.detach().double().requires_grad_()) for name, tensor in stock_model().named_parameters()]
    logits = oracle(dict(weights), ids)[0]
    loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten().cpu())
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, [tensor for _, tensor in weights])])


@torch.no_grad()
def test_a_half_precision_state_keeps_its_sums_in_float32(device):
    model = patched_model(device).bfloat16()
    for start in (None, random_state(device), [part.bfloat16() for part in random_state(device)]):
        state = model(tokens(device), state=start).state
        assert [part.dtype for part in state] == [torch.bfloat16] * 2 + [torch.float32] * 3


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_trains_merges_and_saves(patch_first, tmp_path, device):
    def with_lora(base):
        torch.manual_seed(0)
        targets = ["key", "value", "output"]
        config = peft.LoraConfig(target_modules=targets, modules_to_save=["head"], task_type="CAUSAL_LM")
        return peft.get_peft_model(base, config).train()

    stock, patched = with_lora(stock_model(device)), with_lora((patched_model if patch_first else stock_model)(device))
    attune.patch(patched)
    ids, mask = tokens(device), padding("left", device)
    for model in (stock, patched):
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.3).step()
    expected = oracle(stock.merge_and_unload(), ids, mask)[0][mask.bool().cpu()]
    assert not torch.allclose(expected, oracle(stock_model(), ids, mask)[0][mask.bool().cpu()], atol=0.1)

    def check(model):
        assert_near(model.eval()(ids, attention_mask=mask).logits[mask.bool()], expected)

    check(patched)
    assert torch.equal(*(generated(patched, ids, use_cache=cache) for cache in (True, False)))
    patched.save_pretrained(tmp_path)
    check(peft.PeftModel.from_pretrained(patched_model(device), tmp_path))
    check(patched.merge_and_unload())


def test_a_pass_reads_nothing_from_the_device(device):
    model, ids, mask = patched_model(device), tokens(device), padding("holes", device)
    with HostReads() as reads:
        state = model(ids[:, :6], mask[:, :6]).state
        model(ids[:, 6:], mask, state=state).logits.sum().backward()
    assert reads.count == 0


@torch.no_grad()
def test_a_decoded_token_takes_fewer_operations_than_stock_around_the_recurrence(monkeypatch):
    monkeypatch.setattr(attune.ops, "wkv4", lambda k, v, w, u, initial_state, **options: (v, initial_state))
    monkeypatch.setattr(modeling_rwkv, "rwkv_linear_attention", lambda w, u, k, v, state, **options: (v, state))
    token, counts = tokens(batch=1, length=1), []
    for build in (patched_model, stock_model):
        model, state = build(num_hidden_layers=6, rescale_every=6).train(), [torch.ones(1, WIDTH, 6)] * 5
        with Work() as work:
            model(token, state=state)
        counts.append(work.operations)
    assert counts[0] < 0.75 * counts[1]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("negative", [False, True])
def test_guidance_keeps_the_context_of_its_unconditional_pass(use_cache, negative, device):
    model, ids, options = patched_model(device), tokens(device, batch=2), {"guidance_scale": 3.0}
    if negative:
        options["negative_prompt_ids"] = ids[:, 2:5]
    expected = generated(stock_model(device), ids, use_cache=False, **options)
    assert not torch.equal(expected, generated(model, ids))
    for _ in range(2):
        assert torch.equal(generated(model, ids, use_cache=use_cache, **options), expected)


@torch.no_grad()
def test_an_adapters_bias_is_scaled_with_the_rest_in_float16(device):
    config = peft.LoraConfig(target_modules=["output", "value"], lora_bias=True, init_lora_weights=False)
    ids, model = tokens(device), peft.get_peft_model(patched_model(device), config)
    expected = model.train()(ids).logits  # Nothing is scaled in training.
    assert_near(model.half().eval()(ids).logits, expected, 1e-2)


def assert_documents_are_apart(model, run, rows):
    """`run()` gives the output for `rows`, each a list of documents. It and its gradients must be the oracle's."""
    weights = {name: in_float64(parameter) for name, parameter in model.named_parameters()}
    alone = [[oracle(weights, document[None]) for document in row] for row in rows]
    expected = [torch.cat([torch.cat([logits for logits, _ in row], dim=1) for row in alone])]
    expected += [torch.cat(parts) for parts in zip(*(row[-1][1] for row in alone), strict=True)]
    output = run()
    actual = [output.logits, *plain_sums(output.state)]
    for results in (actual, expected):
        sum(part.tanh().sum() for part in results).backward()
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair)
    for name, parameter in model.named_parameters():
        assert_near(parameter.grad, weights[name].grad, name=name)


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
def test_a_flattening_collators_documents_stay_apart(marks, device):
    model, documents = patched_model(device).train(), tokens(batch=1)[0].split([3, 1, 3])
    collator = transformers.DataCollatorWithFlattening(
        return_position_ids=marks == "position_ids", return_flash_attn_kwargs=marks != "position_ids"
    )
    batch = transformers.BatchEncoding(collator([{"input_ids": document} for document in documents])).to(device)
    assert_documents_are_apart(model, partial(model, **batch, use_cache=True), [documents])
    assert_near(model(**batch).logits, model(**batch, use_cache=True).logits)


@pytest.mark.parametrize("how", ["eager", "one row of positions", "checkpointed", "compiled"])
def test_each_row_may_hold_documents(how, device):
    lengths = [[4, 3]] if how == "one row of positions" else [[2, 5], [7], [3, 3, 1]]
    model, ids = patched_model(device).train(), tokens(device)
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths]).to(device)
    if how == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    rows = [row.split(lengths[index % len(lengths)]) for index, row in enumerate(ids)]
    assert_documents_are_apart(model, partial(call, ids, position_ids=positions, use_cache=True), rows)


@torch.no_grad()
def test_positions_that_mark_no_documents_change_nothing(device):
    model, ids, mask = patched_model(device), tokens(device), padding("left", device)
    assert torch.equal(model(ids, position_ids=torch.arange(5, 12)[None]).logits, model(ids).logits)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    assert torch.equal(model(ids, mask, position_ids=positions).logits, model(ids, mask).logits)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"attention_mask": torch.ones(3, 6)}, ValueError, r"attention_mask must have shape .*\[3, 7\].*got \[3, 6\]"),
        ({"attention_mask": torch.ones(3, 8)}, ValueError, "longer only with a state"),
        ({"attention_mask": torch.ones(3, 1, 7, 7)}, ValueError, r"got \[3, 1, 7, 7\]"),
        ({"attention_mask": [[1] * 7] * 3}, TypeError, "attention_mask must be a tensor, got list"),
        ({"state": random_state()[:3]}, ValueError, "five tensors.*got 3 items"),
        ({"state": random_state(batch=2)}, ValueError, rf"state\[0\] must have shape .*got \[2, {WIDTH}, {LAYERS}\]"),
        ({"state": [None] * 5}, ValueError, r"state\[0\] .*got NoneType"),
        ({"cu_seq_lens_q": torch.tensor([0, 3, 7])}, ValueError, "cu_seqlens needs a batch of one row"),
        ({"position_ids": torch.arange(6)[None]}, ValueError, r"position_ids must have shape .*got \[1, 6\]"),
        ({"inputs_embeds": torch.ones(3, 7, WIDTH)}, ValueError, "exactly one of input_ids and inputs_embeds"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        patched_model()(tokens(), **arguments)
