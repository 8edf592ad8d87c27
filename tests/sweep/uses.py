"""Other ways to call a model. Each gives one tensor to compare, or None if the model has no such call."""

import functools
import inspect

import torch

from optimum.attune.families.heads import is_causal
from tests.patches.tiny import gradients, loss_of

from .inputs import batch_for, real_outputs

_NEW_TOKENS = 3
_PROMPT = 6
_DOCUMENTS = [7, 4]


def _takes(model, *names):
    return set(names) <= inspect.signature(model.forward).parameters.keys()


def _generated(model, padding, tokens, **options):
    batch = {name: it for name, it in batch_for(model, padding).items() if not name.startswith("decoder_")}
    options |= {"max_new_tokens": tokens, "eos_token_id": None, "forced_eos_token_id": None, "num_beams": 1}
    torch.manual_seed(0)
    return model.eval().generate(**batch, **options, output_logits=True, return_dict_in_generate=True)


def generation(model, padding, **options):
    return torch.stack(_generated(model, padding, _NEW_TOKENS, **options).logits) if model.can_generate() else None


def greedy_tokens(model):
    """Enough of them for several replays, and their logits."""
    result = _generated(model, "right" if model.config.is_encoder_decoder else "left", 7, do_sample=False)
    return result.sequences.tolist(), torch.stack(result.logits)


def static_generation(model):
    return generation(model, "left", cache_implementation="static") if model._can_compile_fullgraph else None


@torch.no_grad()
def continuation(model):
    """Several tokens at once, after a cached prompt."""
    if model.config.is_encoder_decoder or not model.can_generate() or not _takes(model, "past_key_values"):
        return None
    batch = batch_for(model, "left")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    torch.manual_seed(0)
    cache = model.eval()(input_ids=ids[:, :_PROMPT], attention_mask=mask[:, :_PROMPT], use_cache=True).past_key_values
    if cache is None:
        return None
    logits = model(input_ids=ids[:, _PROMPT:], attention_mask=mask, past_key_values=cache, use_cache=True).logits
    return logits[mask[:, _PROMPT:].bool()]


@torch.no_grad()
def holes(model):
    batch = batch_for(model, "right")
    batch["attention_mask"][:, 1::3] = 0
    return real_outputs(model.eval(), batch)


@torch.no_grad()
def shared_prefixes(model):
    batch = batch_for(model, "right")
    if "input_ids" not in batch:
        return None
    ids = batch["input_ids"]
    ids[:, :_PROMPT] = torch.where(batch["attention_mask"].bool(), ids[:1], ids)[:, :_PROMPT]
    return real_outputs(model.eval(), batch)


@torch.no_grad()
def documents(model):
    if model.config.is_encoder_decoder or not _takes(model, "position_ids"):
        return None
    batch = batch_for(model)
    positions = torch.arange(batch["input_ids"].shape[1]) % torch.tensor([[4], [6], [9]])
    return real_outputs(
        model.eval(), batch, position_ids=positions, **{"use_cache": False} if _takes(model, "use_cache") else {}
    )


def has_documents(model):
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    return is_decoder and is_causal(model.config.get_text_config()) and _takes(model, "position_ids", "attention_mask")


@torch.no_grad()
def packed_documents(model):
    ids = batch_for(model)["input_ids"][:1]
    positions = torch.cat([torch.arange(size) for size in _DOCUMENTS])[None]
    return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), position_ids=positions)[0]


@torch.no_grad()
def documents_alone(model):
    parts = batch_for(model)["input_ids"][:1].split(_DOCUMENTS, dim=1)
    positions = (torch.arange(size)[None] for size in _DOCUMENTS)
    return torch.cat(
        [model.eval()(input_ids=ids, position_ids=it)[0] for ids, it in zip(parts, positions, strict=True)], dim=1
    )


def checkpointing(model):
    if not model.supports_gradient_checkpointing:
        return None
    model.gradient_checkpointing_enable()
    return gradients(model, loss_of(real_outputs(model.train(), batch_for(model, "left"))))


USES = {
    "generation": functools.partial(generation, padding=None),
    "padded generation": functools.partial(generation, padding="left"),
    "static generation": static_generation,
    "continuation": continuation,
    "holes": holes,
    "shared prefixes": shared_prefixes,
    "documents": documents,
    "checkpointing": checkpointing,
}
