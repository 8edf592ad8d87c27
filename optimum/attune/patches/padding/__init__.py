"""Runs a model's layers on real tokens only, and keeps packed documents apart."""

from .switch import restore_padding, switch_padding

__all__ = ["restore_padding", "switch_padding"]
