"""Pretrained models against stock, on real text with padding on either side."""

import functools

import pytest
import torch
import transformers

from optimum import attune
from tests.patches.spies import attention_calls
from tests.patches.tiny import gradients, relative_error

pytestmark = pytest.mark.pretrained

MODELS = {
    "HuggingFaceTB/SmolLM2-135M": transformers.AutoModelForCausalLM,
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
    "distilbert/distilbert-base-uncased": transformers.AutoModelForMaskedLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}
TEXTS = ["The river ran low that summer, and the mill stood still until the", "Her first question was"]


@pytest.fixture(scope="module", params=MODELS)
def loaded(request, device):
    model = MODELS[request.param].from_pretrained(request.param, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


def inputs_for(model, tokenizer, side):
    """The forward pass's inputs, and the token and whether it is real at each position of the logits."""
    text = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(model.device)
    ids, real = text.input_ids, text.attention_mask
    assert not real.all()
    if not model.config.is_encoder_decoder:
        return {"input_ids": ids, "attention_mask": real}, ids, real.bool()
    inputs = {"decoder_input_ids": ids, "decoder_attention_mask": real}
    if model.main_input_name == "input_ids":
        return {"input_ids": ids, "attention_mask": real, **inputs}, ids, real.bool()
    seconds = torch.arange(32_000) / 16_000
    chirps = [torch.sin(2 * torch.pi * pitch * seconds * (1 + seconds)).numpy() for pitch in (150, 400)]
    audio = transformers.WhisperFeatureExtractor()(chirps, sampling_rate=16_000, return_tensors="pt")
    return {"input_features": audio.input_features.to(model.device), **inputs}, ids, real.bool()


def outcome(model, inputs, ids, real):
    output = model(**inputs)
    logits = output.logits[real]
    model.zero_grad()
    torch.nn.functional.cross_entropy(logits, ids[real].roll(-1)).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not model.can_generate():
        return logits.detach(), gradients, None
    prompt = {name: value for name, value in inputs.items() if not name.startswith("decoder")}
    if "input_features" in inputs:  # Whisper's padding is in its decoder's prompt.
        encoded = transformers.modeling_outputs.BaseModelOutput(output.encoder_last_hidden_state.detach())
        prompt = {**inputs, "input_features": None, "encoder_outputs": encoded}
    tokens = transformers.GenerationMixin.generate(model, **prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    return logits.detach(), gradients, tokens.tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_logits_gradients_and_greedy_tokens_match_stock(loaded, side):
    model, tokenizer = loaded
    arguments = inputs_for(model, tokenizer, side)
    attune.unpatch(model)
    stock_logits, stock_gradients, stock_tokens = outcome(model, *arguments)
    attune.patch(model, skip_padding=True)
    with attention_calls() as calls:
        logits, gradients, tokens = outcome(model, *arguments)

    assert any(call["key_mask"] is not None or call["cu_seqlens"] is not None for call in calls)
    assert attune.stats(model).paths["padding"].taken
    assert relative_error(logits, stock_logits) < 1e-4
    errors = torch.stack([(ours - theirs).norm() for ours, theirs in zip(gradients, stock_gradients, strict=True)])
    assert errors.norm() / torch.stack([gradient.norm() for gradient in stock_gradients]).norm() < 1e-4
    assert tokens == stock_tokens


def test_the_fused_loss_of_a_padded_batch_matches_stock(loaded):
    model, tokenizer = loaded
    inputs, ids, real = inputs_for(model, tokenizer, "right")
    inputs = {name: it for name, it in inputs.items() if not name.startswith("decoder")}
    found = []
    for change in (attune.unpatch, functools.partial(attune.patch, skip_padding=True, fuse_loss=True)):
        change(model)
        for module in model.modules():  # In training, but for the dropout of its parts.
            module.training = isinstance(module, transformers.PreTrainedModel)
        loss = model(**inputs, labels=ids.masked_fill(~real, -100)).loss
        found.append((loss.detach(), gradients(model, loss)))
    paths = attune.stats(model.eval()).paths
    assert paths["loss"].taken == 1 <= paths["padding"].taken
    assert max(map(relative_error, *found)) < 1e-4
