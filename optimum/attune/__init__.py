"""Patch a Hugging Face model at load time to use the fastest attention for its device."""

from . import ops
from .backends.base import Backend, BackendError, Call
from .backends.registry import register_backend, use_backend
from .models.auto import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForSpeechSeq2Seq,
)
from .patches.attention import register_names as _register_names
from .patches.walker import patch, unpatch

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
    "ops",
    "patch",
    "register_backend",
    "unpatch",
    "use_backend",
]

_register_names()
