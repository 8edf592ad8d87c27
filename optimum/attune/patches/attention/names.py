"""Registers the name "attune" with transformers."""

from functools import partial
from types import ModuleType

from transformers import AttentionInterface, AttentionMaskInterface
from wrapt import register_post_import_hook

from ..configs import NAME
from .forward import attention_forward
from .mask_builder import build_mask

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
        # Importing these modules may fetch kernels from the Hub, so wait until the user's program does.
        register_post_import_hook(partial(_add_to_table, table_name), f"transformers.models.{family}.modeling_{family}")


def _add_to_table(table_name: str, source: ModuleType) -> None:
    if table := getattr(source, table_name, None):
        table.setdefault(NAME, table["eager"])
