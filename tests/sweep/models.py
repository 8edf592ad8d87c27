"""Every text model type of transformers, built at a tiny size."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from .sizes import tiny_config

MOST_ELEMENTS = 20_000_000
# The language models inside multimodal ones, and DPR, have none of the heads below.
_HEADLESS = [name for name in modeling_auto.MODEL_MAPPING_NAMES if name.endswith(("_text", "_text_model", "dpr"))]
# A type is built with the first of these heads that it has.
_HEADS = (
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    (modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForTokenClassification),
    (modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES, transformers.AutoModelForQuestionAnswering),
    (modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForSequenceClassification),
    (modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES, transformers.AutoModelForTextEncoding),
    (_HEADLESS, transformers.AutoModel),
)
TYPES = sorted({name for names, _ in _HEADS for name in names})


def build_classifier(model_type):
    """With the head of a reward model. None if the type has no such class."""
    if model_type not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return None
    return build(model_type, auto=transformers.AutoModelForSequenceClassification)


def build(model_type, attn_implementation=None, auto=None, **fields):
    """The same weights on every call, and large enough for a wrong mask to show."""
    auto = auto or next(auto for names, auto in _HEADS if model_type in names)
    config = tiny_config(model_type)
    config.update(fields)
    options = {"attn_implementation": attn_implementation, "dtype": torch.float32}
    with torch.device("meta"):
        outline = auto.from_config(copy.deepcopy(config), **options)
    elements = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if elements > MOST_ELEMENTS:
        raise MemoryError(f"it shrinks only to {elements:,} elements, and the limit is {MOST_ELEMENTS:,}")
    torch.manual_seed(0)
    model = auto.from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model
