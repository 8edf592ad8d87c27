"""Patch a Hugging Face model at load time to use the fastest attention for its device."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from . import ops
from .api import patch, stats, unpatch
from .backends.base import Backend, BackendError, Call
from .backends.registry import register_backend, use_backend
from .loaders import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
)
from .models.gsa.config import GSAConfig
from .models.gsa.model import GSAForCausalLM, GSAForSequenceClassification, GSAModel
from .models.registration import register_models as _register_models
from .models.rwkv6.config import Rwkv6Config
from .models.rwkv6.model import Rwkv6ForCausalLM, Rwkv6ForSequenceClassification, Rwkv6Model
from .models.rwkv6.tokenizer import Rwkv6Tokenizer
from .patches.attention import register_names as _register_names
from .patches.legacy import register_old_names as _register_old_names

if TYPE_CHECKING:
    from .diagnostics.checking import check
    from .diagnostics.finding import Finding
    from .diagnostics.watch import NanWatch, NanWatchCallback, NonFiniteGradientError, replay

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "Backend",
    "BackendError",
    "Call",
    "Finding",
    "GSAConfig",
    "GSAForCausalLM",
    "GSAForSequenceClassification",
    "GSAModel",
    "NanWatch",
    "NanWatchCallback",
    "NonFiniteGradientError",
    "Rwkv6Config",
    "Rwkv6ForCausalLM",
    "Rwkv6ForSequenceClassification",
    "Rwkv6Model",
    "Rwkv6Tokenizer",
    "check",
    "ops",
    "patch",
    "register_backend",
    "replay",
    "stats",
    "unpatch",
    "use_backend",
]

# Loaded on first use: most programs need none of them.
_DIAGNOSTICS = {
    "check": "checking",
    "Finding": "finding",
    "NanWatch": "watch",
    "NanWatchCallback": "watch",
    "NonFiniteGradientError": "watch",
    "replay": "watch",
}


def __getattr__(name: str) -> Any:
    if name not in _DIAGNOSTICS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".diagnostics.{_DIAGNOSTICS[name]}", __name__), name)


_register_names()
_register_models()
_register_old_names(patch)
