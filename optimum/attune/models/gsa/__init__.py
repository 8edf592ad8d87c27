"""Gated Slot Attention."""
