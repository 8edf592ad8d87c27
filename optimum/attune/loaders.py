"""transformers' Auto classes, returning patched models. They keep their names: checkpoints' `auto_map` uses them."""

from typing import Any

import transformers

from .api import patch
from .models.registration import only_our_models, own_config
from .models.rwkv6.config import Rwkv6Config
from .models.rwkv6.pth import is_pth
from .patches.configs import NAME


class _Patching:
    _model_mapping: Any

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a model as the transformers class of this name does, and patch it."""
        load = super().from_pretrained  # type: ignore[misc]
        if is_pth(pretrained_model_name_or_path) and Rwkv6Config in cls._model_mapping:  # It has no config to go by.
            load = cls._model_mapping[Rwkv6Config].from_pretrained
        if "config" in kwargs:
            kwargs["config"] = own_config(kwargs["config"])
        with only_our_models():
            loaded = load(pretrained_model_name_or_path, *args, **_for_stock(kwargs))
        patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # a pair with `output_loading_info`
        return loaded

    @classmethod
    def from_config(cls, config: transformers.PreTrainedConfig, **kwargs: Any) -> Any:
        """Build a model with fresh weights as the transformers class of this name does, and patch it."""
        if not isinstance(config, transformers.PreTrainedConfig):
            raise TypeError(f"config must be a transformers config, got {type(config).__name__}")
        model = super().from_config(own_config(config), **_for_stock(kwargs))  # type: ignore[misc]
        patch(model)
        return model


def _for_stock(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Loading without our name leaves it to `patch` to decide, and a caller's config as it was."""
    return {key: value for key, value in kwargs.items() if not (key == "attn_implementation" and value == NAME)}


class AutoModel(_Patching, transformers.AutoModel):
    """`transformers.AutoModel`, patched."""


class AutoModelForCausalLM(_Patching, transformers.AutoModelForCausalLM):
    """`transformers.AutoModelForCausalLM`, patched."""


class AutoModelForMaskedLM(_Patching, transformers.AutoModelForMaskedLM):
    """`transformers.AutoModelForMaskedLM`, patched."""


class AutoModelForSeq2SeqLM(_Patching, transformers.AutoModelForSeq2SeqLM):
    """`transformers.AutoModelForSeq2SeqLM`, patched."""


class AutoModelForSequenceClassification(_Patching, transformers.AutoModelForSequenceClassification):
    """`transformers.AutoModelForSequenceClassification`, patched."""


class AutoModelForSpeechSeq2Seq(_Patching, transformers.AutoModelForSpeechSeq2Seq):
    """`transformers.AutoModelForSpeechSeq2Seq`, patched."""
