"""Runs transformers' RWKV-4 through `ops.wkv4`, and keeps it from writing into states and weights."""

from .switch import restore_rwkv4, switch_rwkv4

__all__ = ["restore_rwkv4", "switch_rwkv4"]
