"""Routes transformers' attention interface to `ops.attention`."""

from .names import register_names
from .switch import restore_attention, switch_attention

__all__ = ["register_names", "restore_attention", "switch_attention"]
