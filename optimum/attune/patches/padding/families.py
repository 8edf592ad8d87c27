"""The models in which only attention mixes positions, and what each of their heads reads."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..attention.setting import NAME

_BASES = frozenset(
    f"{family}Model"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3Text", "Phi3", "GPT2", "Bert")
)

NEXT_TOKENS, TOKENS, LAST_TOKEN, POOLER = "next tokens", "tokens", "last token", "pooler"
# By the end of the class's name. Question answering is absent: its softmax runs over padded positions too.
_HEADS = {
    "BertForSequenceClassification": POOLER,
    "BertForMultipleChoice": POOLER,
    "BertForNextSentencePrediction": POOLER,
    "BertForPreTraining": TOKENS,
    "BertForMaskedLM": TOKENS,
    "ForTokenClassification": TOKENS,
    "ForSequenceClassification": LAST_TOKEN,
    "ForCausalLM": NEXT_TOKENS,
    "GPT2LMHeadModel": NEXT_TOKENS,
}
_ALL_POSITIONS = ("ForQuestionAnswering", "GPT2DoubleHeadsModel")


def is_verified(module: nn.Module) -> bool:
    return any(name in _BASES for name in _stock_names(module))


def reading_of(head: nn.Module) -> str | None:
    """Which positions a head's result depends on; None if that is not known."""
    return next((kind for name in _stock_names(head) for end, kind in _HEADS.items() if name.endswith(end)), None)


def reads_all_positions(head: nn.Module) -> bool:
    return any(name.endswith(_ALL_POSITIONS) for name in _stock_names(head))


def objection(config: Any) -> str | None:
    """Why a model of a verified family, as it is configured now, cannot be told where its sequences end."""
    if config._attn_implementation != NAME:
        return "its attention is not patched"
    fields = vars(config)  # Looking up a field that a config lacks is slow.
    if fields.get("use_bidirectional_attention") or fields.get("is_causal") is False:
        return "a decoder with bidirectional attention is not verified"
    if fields.get("add_cross_attention") or (fields.get("is_decoder") and is_encoder(config)):
        return "cross-attention, and BERT as a decoder, are not verified"
    return None


def is_encoder(config: Any) -> bool:
    return config.model_type == "bert"


def _stock_names(module: nn.Module) -> Iterator[str]:
    """The names of transformers' own classes whose `forward` this module's class has."""
    if isinstance(module, PreTrainedModel):
        forward = type(module).forward
        for owner in type(module).__mro__:
            if owner.__module__.startswith("transformers.models.") and getattr(owner, "forward", None) is forward:
                yield owner.__name__
