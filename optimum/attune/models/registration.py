"""Registers RWKV-6 and GSA with transformers' Auto classes, beside flash-linear-attention's models of the same types.

Whichever package is imported first, transformers' Auto classes give that library the checkpoints that it can load, and
this package the rest. This package's own loaders always give its own models.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    TOKENIZER_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)
from wrapt import register_post_import_hook

from .gsa.config import GSAConfig
from .gsa.model import GSAForCausalLM, GSAForSequenceClassification, GSAModel
from .rwkv6.config import Rwkv6Config, is_fla_format
from .rwkv6.model import Rwkv6ForCausalLM, Rwkv6ForSequenceClassification, Rwkv6Model
from .rwkv6.tokenizer import Rwkv5Tokenizer, Rwkv6Tokenizer

_RWKV6_CLASSES = {
    AutoModel: Rwkv6Model,
    AutoModelForCausalLM: Rwkv6ForCausalLM,
    AutoModelForSequenceClassification: Rwkv6ForSequenceClassification,
}
_GSA_CLASSES = {
    AutoModel: GSAModel,
    AutoModelForCausalLM: GSAForCausalLM,
    AutoModelForSequenceClassification: GSAForSequenceClassification,
}

_only_ours: ContextVar[bool] = ContextVar("attune_only_own_models", default=False)


def register_models() -> None:
    for config, classes in ((Rwkv6Config, _RWKV6_CLASSES), (GSAConfig, _GSA_CLASSES)):
        AutoConfig.register(config.model_type, config, exist_ok=True)
        for auto, model in classes.items():
            auto.register(config, model, exist_ok=True)
    for tokenizer in (Rwkv5Tokenizer, Rwkv6Tokenizer):
        AutoTokenizer.register(Rwkv6Config, _known_by_name(tokenizer), exist_ok=True)
    TOKENIZER_MAPPING.register(Rwkv6Config, Rwkv6Tokenizer, exist_ok=True)  # type: ignore[arg-type]
    # These run at once if the module is imported already.
    register_post_import_hook(_share_rwkv6, "fla.models.rwkv6")
    register_post_import_hook(_share_gsa, "fla.models.gsa")


def _known_by_name(tokenizer: Any) -> type:
    """Other models' repositories give these names to code of their own, which `trust_remote_code=True` must still run.

    AutoTokenizer prefers a registered class to that code, unless the class's module is one of transformers'.
    """
    return type(tokenizer.__name__, (), {"__module__": "transformers.", "from_pretrained": tokenizer.from_pretrained})


def own_config(config: Any) -> Any:
    """Another package's config for one of these two model types, as ours. Anything else is returned as it is."""
    for ours in (Rwkv6Config, GSAConfig):
        if isinstance(config, PreTrainedConfig) and config.model_type == ours.model_type:
            return config if isinstance(config, ours) else ours.from_dict(config.to_dict())
    return config


@contextlib.contextmanager
def only_our_models() -> Iterator[None]:
    token = _only_ours.set(True)
    try:
        yield
    finally:
        _only_ours.reset(token)


def _share_rwkv6(fla: ModuleType) -> None:
    if theirs := getattr(fla, "RWKV6Config", None):
        _share(Rwkv6Config, theirs, is_fla_format)


def _share_gsa(fla: ModuleType) -> None:
    if theirs := getattr(fla, "GSAConfig", None):
        _share(GSAConfig, theirs, lambda fields: not fields.get("norm_first"))  # It cannot load the 2024 layout.
        classifiers: Any = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if theirs not in classifiers:
            classifiers.register(theirs, GSAForSequenceClassification)


def _share(ours: Any, theirs: Any, is_theirs: Callable[[dict[str, Any]], bool]) -> None:
    """A model type has room for one config class. Put one there that hands each config to its owner."""

    def owner(fields: dict[str, Any]) -> Any:
        return theirs if is_theirs(fields) and not _only_ours.get() else ours

    class SharedConfig(PreTrainedConfig):
        model_type = ours.model_type

        def __new__(cls, **fields: Any) -> Any:
            return owner(fields)(**fields)

        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
            return owner(config_dict).from_dict(config_dict, **kwargs)

    AutoConfig.register(ours.model_type, SharedConfig, exist_ok=True)
