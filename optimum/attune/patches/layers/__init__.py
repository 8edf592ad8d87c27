"""Fused norms, rotary embeddings and gated activations inside the layers of known families."""

from .switch import restore_layers, switch_layers

__all__ = ["restore_layers", "switch_layers"]
