"""Registers the name "attune" with transformers."""

import importlib

from transformers import AttentionInterface, AttentionMaskInterface

from .forward import attention_forward
from .mask_builder import build_mask
from .setting import NAME

# These language models look their attention class up by name, and would raise KeyError on ours.
_CLASS_TABLES = {
    "falcon": "FALCON_ATTENTION_CLASSES",
    "git": "GIT_SELF_ATTENTION_CLASSES",
    "gpt_neo": "GPT_NEO_ATTENTION_CLASSES",
    "gptj": "GPTJ_ATTENTION_CLASSES",
}


def register_names() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, build_mask)
    for family, table_name in _CLASS_TABLES.items():
        try:
            source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        except ImportError:
            continue
        if table := getattr(source, table_name, None):
            table.setdefault(NAME, table["eager"])
