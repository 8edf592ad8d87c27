"""Patch a Hugging Face model at load time to use the fastest attention for its device."""

from . import ops
from .backends.base import Backend, BackendError, Call
from .backends.registry import register_backend, use_backend

__all__ = ["Backend", "BackendError", "Call", "ops", "register_backend", "use_backend"]
