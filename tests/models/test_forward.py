"""One call of RWKV-6 or GSA: state, masks, documents, precision and arguments."""

import copy

import pytest
import torch
import transformers

from optimum import attune
from optimum.attune.benchmarking import count_budget
from tests.models.golden import (
    GOLDEN,
    GSA_OPTIONS,
    KINDS,
    assert_close,
    golden_fields,
    model_of,
    random_gsa,
    random_ids,
)
from tests.models.gsa_oracle import gsa_logits
from tests.patches.tiny import gradients, loss_of, relative_error

every_kind = pytest.mark.parametrize("kind", KINDS)
HOLES = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 0, 1, 1, 0], [1, 1, 0, 0, 0, 0, 0, 0, 0]])


@pytest.mark.parametrize(
    "options",
    [GSA_OPTIONS, {"feature_map": "relu", "num_slots": None}, {"use_short_conv": True, "conv_size": 2, "expand_k": 2}],
)
def test_gsa_options_follow_the_formulas(options):
    model, ids = random_gsa(**options), random_ids(1, 11)
    assert_close(model(ids).logits[0].double(), gsa_logits(model.state_dict(), model.config, ids[0]))


@every_kind
@pytest.mark.parametrize("carrier", ["state", "past_key_values", "cache"])
def test_calls_joined_by_the_state_equal_one_call_in_logits_and_gradients(kind, carrier):
    model, ids = model_of(kind), random_ids(2, 12)
    whole = model(ids)
    pieces, carried = [], None
    for piece in ids.split([5, 2, 1, 4], dim=1):
        output = model(piece, **{carrier: carried})
        carried = output.state if carrier == "state" else output.past_key_values
        pieces.append(output.logits)
    assert_close(torch.cat(pieces, dim=1), whole.logits)
    assert_close(output.state, whole.state)
    joined = gradients(model, loss_of(torch.cat(pieces, dim=1)))
    assert relative_error(joined, gradients(model, loss_of(whole.logits))) < 1e-4


@every_kind
@pytest.mark.parametrize("length", [1, 4])
def test_a_state_is_only_read(kind, length):
    model, ids = model_of(kind), random_ids(2, length)
    with torch.no_grad():
        start = model(random_ids(2, 5))
        for given in (start.state, start.past_key_values):
            before = copy.deepcopy(given)
            assert_close(model(ids, state=given).logits, model(ids, state=given).logits, atol=0)
            assert_close(getattr(given, "state", given), getattr(before, "state", before), atol=0)


@every_kind
def test_a_cache_keeps_no_more_memory_than_its_own(kind):
    with torch.no_grad():
        cache = model_of(kind)(random_ids(1, 40)).past_key_values
    assert all(part.untyped_storage().nbytes() <= 2 * part.nbytes for layer in cache.layers for part in layer)


@every_kind
def test_one_learned_state_serves_every_row_and_gets_the_true_gradient(kind):
    model, ids = model_of(kind).double(), random_ids(3, 4)
    state = [part.detach().requires_grad_() for part in model(random_ids(1, 6)).state]

    def loss_from(parts):
        return model(ids, state=parts).logits.sin().sum()

    for index, gradient in enumerate(torch.autograd.grad(loss_from(state), state)):
        step = 1e-6 * torch.randn_like(gradient)
        above, below = ([*state[:index], state[index] + it, *state[index + 1 :]] for it in (step, -step))
        assert (loss_from(above) - loss_from(below)).item() == pytest.approx(2 * (gradient * step).sum().item(), 1e-4)


@every_kind
def test_a_part_of_the_state_given_as_none_is_zeros(kind):
    model, ids = model_of(kind), random_ids(2, 3)
    state = model(ids).state
    for index, part in enumerate(state):
        absent, zeros = ([*state[:index], it, *state[index + 1 :]] for it in (None, torch.zeros_like(part)))
        assert_close(model(ids, state=absent).logits, model(ids, state=zeros).logits)


@every_kind
def test_masked_tokens_are_skipped_wherever_they_are(kind):
    model, ids, real = model_of(kind), random_ids(3, 9), HOLES.bool()
    padded = model(ids, attention_mask=HOLES)
    alone = [model(ids[row, real[row]][None]) for row in range(3)]
    expected = torch.cat([output.logits[0] for output in alone])
    assert padded.logits.isfinite().all()
    assert_close(padded.logits[real], expected)
    assert_close(padded.state, [torch.cat(parts) for parts in zip(*(output.state for output in alone), strict=True)])
    assert relative_error(gradients(model, loss_of(padded.logits[real])), gradients(model, loss_of(expected))) < 1e-4


@every_kind
@pytest.mark.parametrize("length", [1, 3])
def test_a_row_of_padding_hands_its_state_through(kind, length):
    model = model_of(kind)
    state = model(random_ids(1, 4)).state
    mask = torch.tensor([[1] * 4 + [0] * length])  # It covers the earlier tokens too, as in `generate`.
    assert_close(model(random_ids(1, length), attention_mask=mask, state=state).state, state, atol=1e-6)


@every_kind
@pytest.mark.parametrize("boundaries", ["position_ids", "cu_seqlens", "cu_seq_lens_q"])
def test_packed_documents_do_not_see_each_other(kind, boundaries):
    model, ids, lengths = model_of(kind), random_ids(1, 12), [5, 1, 2, 4]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    marks = positions if boundaries == "position_ids" else torch.tensor([0, 5, 5, 6, 8, 12], dtype=torch.int32)
    packed = model(ids, **{boundaries: marks})
    apart = [model(document) for document in ids.split(lengths, dim=1)]
    expected = torch.cat([output.logits for output in apart], dim=1)
    assert_close(packed.logits, expected)
    assert relative_error(gradients(model, loss_of(packed.logits)), gradients(model, loss_of(expected))) < 1e-4
    following = random_ids(1, 4)
    assert_close(model(following, state=packed.state).logits, model(following, state=apart[-1].state).logits)


@pytest.mark.parametrize("name", ["rwkv6", "gsa"])
@pytest.mark.parametrize("with_boundaries", [False, True])
def test_the_flattening_collator_gives_the_loss_of_its_documents_apart(name, with_boundaries):
    model, documents = model_of(name), random_ids(1, 9).split([6, 3], dim=1)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_boundaries)
    batch = collator([{"input_ids": ids[0].tolist()} for ids in documents])
    assert_close(model(**batch).loss, sum(model(ids, labels=ids, num_items_in_batch=7).loss for ids in documents))


@every_kind
def test_no_call_reads_a_value_on_the_host(kind):
    model, ids = model_of(kind), random_ids(3, 9)
    classifier = attune.AutoModelForSequenceClassification.from_config(model.config)
    with attune.use_backend("portable"), count_budget() as budget:
        state = model(ids, attention_mask=HOLES, labels=ids).state
        model(ids[:, :1], attention_mask=HOLES, state=state)
        model(ids, position_ids=HOLES.cumsum(1))
        model(ids[:1], cu_seqlens=torch.tensor([0, 4, 9]))
        classifier(ids, attention_mask=HOLES, labels=torch.tensor([0, 1, 0]))
    assert budget.total.operations > 0
    assert budget.total.host_reads == 0


@pytest.mark.parametrize("kind", ["rwkv6", "gsa-options"])
def test_torch_compile_takes_a_padded_call_as_one_graph(kind):
    model, ids = model_of(kind, num_hidden_layers=1), random_ids(3, 9)
    compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, attention_mask=HOLES)
    plain = model(ids, attention_mask=HOLES)
    assert_close((compiled.logits, compiled.state), (plain.logits, plain.state))
    assert relative_error(gradients(model, loss_of(compiled.logits)), gradients(model, loss_of(plain.logits))) < 1e-4


@pytest.mark.parametrize("name", ["rwkv6", "gsa"])
def test_a_classifier_scores_the_last_real_token(name):
    model = attune.AutoModelForSequenceClassification.from_pretrained(GOLDEN / name, num_labels=3, pad_token_id=0)
    ids, real, labels = random_ids(3, 9), HOLES.bool(), torch.tensor([2, 0, 1])
    alone = torch.cat([model.score(model.base_model(ids[row, real[row]][None])[0][:, -1]) for row in range(3)])
    output = model(ids, attention_mask=HOLES, labels=labels)
    assert_close(output.logits, alone)
    assert_close(output.loss, torch.nn.functional.cross_entropy(alone, labels))
    assert_close(model((ids * HOLES)[2:]).logits, alone[2:])


@every_kind
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.05), (torch.float16, 0.006)])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_stays_close_and_keeps_its_memory_in_float32(kind, dtype, limit, autocast):
    model, ids = model_of(kind), random_ids(2, 9)
    expected = model(ids).logits
    with torch.autocast("cpu", dtype, enabled=autocast):
        model = model if autocast else model.to(dtype)
        first = model(ids[:, :8])
        logits = torch.cat([first.logits, model(ids[:, 8:], state=first.state).logits], dim=1)
    assert (logits.dtype, first.state[1].dtype) == (dtype, torch.float32)
    assert relative_error(logits, expected) < limit
    assert gradients(model, loss_of(logits)).isfinite().all()


def deep_rwkv6(rescale_every):
    fields = {**golden_fields("rwkv6"), "num_hidden_layers": 6, "rescale_every": rescale_every}
    return attune.Rwkv6ForCausalLM(attune.Rwkv6Config(**fields)).eval()


@pytest.mark.parametrize("autocast", [False, True])
def test_float16_holds_a_residual_stream_beyond_its_range_and_leaves_the_weights_alone(autocast):
    model, ids = deep_rwkv6(rescale_every=1), random_ids(2, 8)
    with torch.no_grad():
        model.rwkv.blocks[4].feed_forward.value.weight *= 4e5
    expected = model(ids, output_hidden_states=True)
    assert expected.hidden_states[5].abs().max() > torch.finfo(torch.float16).max

    model = model if autocast else model.half()
    weights = copy.deepcopy(model.state_dict())
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        output = model(ids, output_hidden_states=True)
        model.config.rescale_every = 0
        assert not model(ids).logits.isfinite().all()
    assert relative_error(output.logits, expected.logits) < 0.01
    assert relative_error(output.hidden_states[5], expected.hidden_states[5]) < 0.01
    assert_close(model.state_dict(), weights, atol=0)


def test_rescaling_does_not_let_the_norms_epsilon_grow():
    model, ids = deep_rwkv6(rescale_every=1), random_ids(2, 8)
    for norm in model.rwkv.blocks[5].ln1, model.rwkv.blocks[5].ln2, model.rwkv.ln_out:
        norm.eps = 0.01
    expected = model(ids).logits
    assert relative_error(model.half()(ids).logits, expected) < 0.01


def test_float16_holds_a_recurrence_beyond_its_range():
    model, ids = model_of("rwkv6"), random_ids(2, 8)
    with torch.no_grad():
        for name in ("receptance", "key", "value"):
            getattr(model.rwkv.blocks[0].attention, name).weight *= 100
    expected = model(ids).logits
    assert relative_error(model.half()(ids).logits, expected) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_decay_whose_exponential_overflows_forgets_all_with_finite_gradients(dtype):
    model, ids = model_of("rwkv6", dtype=dtype), random_ids(2, 8)
    outcomes = []
    for exponent in (12.0, 1000.0):
        with torch.no_grad():
            model.rwkv.blocks[0].attention.time_decay[..., ::2] = exponent
        logits = model(ids).logits
        outcomes.append((logits, gradients(model, loss_of(logits))))
    assert outcomes[1][1].isfinite().all()
    assert_close(*outcomes, atol=0)


@every_kind
def test_the_usual_arguments_and_outputs(kind):
    model, ids = model_of(kind), random_ids(2, 6)
    output = model(ids, labels=ids, output_hidden_states=True)
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, ids[:, 1:]))
    assert len(output.hidden_states) == 3
    assert_close(output.hidden_states[-1], model.base_model(ids).last_hidden_state)
    assert_close(model(inputs_embeds=output.hidden_states[0]).logits, output.logits)
    assert_close(model(ids, logits_to_keep=2).logits, output.logits[:, -2:])
    assert_close(model(ids, logits_to_keep=torch.tensor([0, 3])).logits, output.logits[:, [0, 3]])
    assert_close(model(ids, use_cache=False, return_dict=False), (output.logits,))
    assert model(ids, use_cache=False).state is None
    model.resize_token_embeddings(100, mean_resizing=False)
    assert_close(model(ids, labels=ids).logits[..., :96], output.logits)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_ids": None}, ValueError, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": torch.zeros(4).long()}, ValueError, r"input_ids must have shape \[B, T\]"),
        ({"input_ids": torch.zeros(2, 0).long()}, ValueError, "at least one token"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(2, 4, 3)}, ValueError, r"\[B, T, 64\]"),
        ({"attention_mask": torch.ones(2, 3)}, ValueError, r"attention_mask must have shape \[B, T\] = \[2, 4\]"),
        ({"attention_mask": torch.ones(2, 1, 4, 4)}, ValueError, "attention_mask must have shape"),
        ({"position_ids": torch.arange(4)}, ValueError, "position_ids must have shape"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, "cu_seqlens needs a batch of one row"),
        ({"state": [None]}, ValueError, "state must have 3 parts, got 1"),
        ({"state": [torch.zeros(3, 64, 2), None, None]}, ValueError, r"state\[0\] must have shape \[2, 64, 2\]"),
        ({"state": [None, 0, None]}, TypeError, r"state\[1\] must be a float tensor or None, got int"),
        ({"state": [None] * 3, "past_key_values": [None] * 3}, ValueError, "only one of"),
        ({"past_key_values": transformers.DynamicCache()}, TypeError, "got DynamicCache"),
        ({"output_attentions": True}, ValueError, "no attention weights"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        model_of("rwkv6")(**{"input_ids": random_ids(2, 4), **arguments})


def test_another_models_cache_is_refused():
    ids = random_ids(1, 2)
    with pytest.raises(ValueError, match="another kind or depth"):
        model_of("rwkv6")(ids, past_key_values=model_of("gsa")(ids).past_key_values)
